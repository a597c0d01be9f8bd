pipelineInfo:
  name: churn
  description: Compiled by tfx-convoy for kubeflow.
schemaVersion: 2.1.0
sdkVersion: convoy-0.1.0
defaultPipelineRoot: gs://b/r
root:
  inputDefinitions:
    parameters:
      data_dir:
        parameterType: STRING
        defaultValue: gs://b/d
        isOptional: true
        description: Holds the CSV or Parquet files.
      steps:
        parameterType: NUMBER_INTEGER
        defaultValue: 4000
        isOptional: true
        description: The step to train to.
      workers:
        parameterType: NUMBER_INTEGER
        defaultValue: 1
        isOptional: true
        description: Worker processes.
  dag:
    tasks:
      check-news:
        taskInfo:
          name: check-news
        componentRef:
          name: comp-check-news
        inputs:
          parameters:
            input_base:
              componentInputParameter: data_dir
            steps:
              componentInputParameter: steps
        cachingOptions: {}
        retryPolicy:
          maxRetryCount: 2
          backoffDuration: 30s
          backoffFactor: 2
          backoffMaxDuration: 31536000s
      if-news:
        taskInfo:
          name: if-news
        componentRef:
          name: comp-if-news
        dependentTasks:
        - check-news
        inputs:
          parameters:
            data_dir:
              componentInputParameter: data_dir
            steps:
              componentInputParameter: steps
            workers:
              componentInputParameter: workers
            has_news:
              taskOutputParameter:
                producerTask: check-news
                outputParameterKey: has_news
        triggerPolicy:
          condition: inputs.parameter_values['has_news'] == 'yes'
components:
  comp-baseline-look:
    executorLabel: exec-baseline-look
    outputDefinitions:
      parameters:
        convoy_looked:
          parameterType: STRING
  comp-baseline:
    executorLabel: exec-baseline
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
    inputDefinitions:
      parameters:
        convoy_looked:
          parameterType: STRING
  comp-csv-spans-look:
    executorLabel: exec-csv-spans-look
    inputDefinitions:
      parameters:
        input_base:
          parameterType: STRING
    outputDefinitions:
      parameters:
        convoy_looked:
          parameterType: STRING
  comp-csv-spans:
    executorLabel: exec-csv-spans
    inputDefinitions:
      parameters:
        input_base:
          parameterType: STRING
        convoy_looked:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
  comp-statistics-gen:
    executorLabel: exec-statistics-gen
    inputDefinitions:
      artifacts:
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
    outputDefinitions:
      artifacts:
        statistics:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
  comp-schema-gen:
    executorLabel: exec-schema-gen
    inputDefinitions:
      artifacts:
        statistics:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
    outputDefinitions:
      artifacts:
        schema:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
  comp-transform:
    executorLabel: exec-transform
    inputDefinitions:
      artifacts:
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        schema:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
    outputDefinitions:
      artifacts:
        transform_graph:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        transformed_examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        updated_analyzer_cache:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
  comp-trainer:
    executorLabel: exec-trainer
    inputDefinitions:
      artifacts:
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        transform_graph:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        steps:
          parameterType: NUMBER_INTEGER
        workers:
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        model_run:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        training_metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
  comp-serving-check-look:
    executorLabel: exec-serving-check-look
    outputDefinitions:
      parameters:
        convoy_looked:
          parameterType: STRING
  comp-serving-check:
    executorLabel: exec-serving-check
    inputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
      parameters:
        convoy_looked:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        blessing:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
  comp-evaluator:
    executorLabel: exec-evaluator
    inputDefinitions:
      artifacts:
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        baseline_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
    outputDefinitions:
      artifacts:
        evaluation:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        blessing:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        evaluation_metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        verdict:
          artifactType:
            schemaTitle: system.Markdown
            schemaVersion: 0.0.1
  comp-pusher:
    executorLabel: exec-pusher
    inputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        model_blessing:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        infra_blessing:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
    outputDefinitions:
      artifacts:
        pushed_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
  comp-logbook:
    executorLabel: exec-logbook
    inputDefinitions:
      artifacts:
        examples:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        pushed_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        input_base:
          parameterType: STRING
        steps:
          parameterType: NUMBER_INTEGER
  comp-check-news:
    executorLabel: exec-check-news
    inputDefinitions:
      parameters:
        input_base:
          parameterType: STRING
        steps:
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        has_news:
          parameterType: STRING
  comp-if-news:
    inputDefinitions:
      parameters:
        data_dir:
          parameterType: STRING
        steps:
          parameterType: NUMBER_INTEGER
        workers:
          parameterType: NUMBER_INTEGER
        has_news:
          parameterType: STRING
    dag:
      tasks:
        baseline-look:
          taskInfo:
            name: baseline-look
          componentRef:
            name: comp-baseline-look
          cachingOptions: {}
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        baseline:
          taskInfo:
            name: baseline
          componentRef:
            name: comp-baseline
          dependentTasks:
          - baseline-look
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
          inputs:
            parameters:
              convoy_looked:
                taskOutputParameter:
                  producerTask: baseline-look
                  outputParameterKey: convoy_looked
        csv-spans-look:
          taskInfo:
            name: csv-spans-look
          componentRef:
            name: comp-csv-spans-look
          inputs:
            parameters:
              input_base:
                componentInputParameter: data_dir
          cachingOptions: {}
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        csv-spans:
          taskInfo:
            name: csv-spans
          componentRef:
            name: comp-csv-spans
          dependentTasks:
          - csv-spans-look
          inputs:
            parameters:
              input_base:
                componentInputParameter: data_dir
              convoy_looked:
                taskOutputParameter:
                  producerTask: csv-spans-look
                  outputParameterKey: convoy_looked
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        statistics-gen:
          taskInfo:
            name: statistics-gen
          componentRef:
            name: comp-statistics-gen
          dependentTasks:
          - csv-spans
          inputs:
            artifacts:
              examples:
                taskOutputArtifact:
                  producerTask: csv-spans
                  outputArtifactKey: examples
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        schema-gen:
          taskInfo:
            name: schema-gen
          componentRef:
            name: comp-schema-gen
          dependentTasks:
          - statistics-gen
          inputs:
            artifacts:
              statistics:
                taskOutputArtifact:
                  producerTask: statistics-gen
                  outputArtifactKey: statistics
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        transform:
          taskInfo:
            name: transform
          componentRef:
            name: comp-transform
          dependentTasks:
          - csv-spans
          - schema-gen
          - statistics-gen
          inputs:
            artifacts:
              examples:
                taskOutputArtifact:
                  producerTask: csv-spans
                  outputArtifactKey: examples
              schema:
                taskOutputArtifact:
                  producerTask: schema-gen
                  outputArtifactKey: schema
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        trainer:
          taskInfo:
            name: trainer
          componentRef:
            name: comp-trainer
          dependentTasks:
          - baseline
          - transform
          inputs:
            artifacts:
              examples:
                taskOutputArtifact:
                  producerTask: transform
                  outputArtifactKey: transformed_examples
              transform_graph:
                taskOutputArtifact:
                  producerTask: transform
                  outputArtifactKey: transform_graph
              base_model:
                taskOutputArtifact:
                  producerTask: baseline
                  outputArtifactKey: model
            parameters:
              steps:
                componentInputParameter: steps
              workers:
                componentInputParameter: workers
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        serving-check-look:
          taskInfo:
            name: serving-check-look
          componentRef:
            name: comp-serving-check-look
          dependentTasks:
          - csv-spans
          - trainer
          cachingOptions: {}
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        serving-check:
          taskInfo:
            name: serving-check
          componentRef:
            name: comp-serving-check
          dependentTasks:
          - serving-check-look
          - csv-spans
          - trainer
          inputs:
            artifacts:
              model:
                taskOutputArtifact:
                  producerTask: trainer
                  outputArtifactKey: model
              examples:
                taskOutputArtifact:
                  producerTask: csv-spans
                  outputArtifactKey: examples
            parameters:
              convoy_looked:
                taskOutputParameter:
                  producerTask: serving-check-look
                  outputParameterKey: convoy_looked
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        evaluator:
          taskInfo:
            name: evaluator
          componentRef:
            name: comp-evaluator
          dependentTasks:
          - baseline
          - csv-spans
          - serving-check
          - trainer
          inputs:
            artifacts:
              examples:
                taskOutputArtifact:
                  producerTask: csv-spans
                  outputArtifactKey: examples
              model:
                taskOutputArtifact:
                  producerTask: trainer
                  outputArtifactKey: model
              baseline_model:
                taskOutputArtifact:
                  producerTask: baseline
                  outputArtifactKey: model
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        pusher:
          taskInfo:
            name: pusher
          componentRef:
            name: comp-pusher
          dependentTasks:
          - evaluator
          - serving-check
          - trainer
          inputs:
            artifacts:
              model:
                taskOutputArtifact:
                  producerTask: trainer
                  outputArtifactKey: model
              model_blessing:
                taskOutputArtifact:
                  producerTask: evaluator
                  outputArtifactKey: blessing
              infra_blessing:
                taskOutputArtifact:
                  producerTask: serving-check
                  outputArtifactKey: blessing
          cachingOptions:
            enableCache: true
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
        logbook:
          taskInfo:
            name: logbook
          componentRef:
            name: comp-logbook
          dependentTasks:
          - csv-spans
          - pusher
          inputs:
            artifacts:
              examples:
                taskOutputArtifact:
                  producerTask: csv-spans
                  outputArtifactKey: examples
              pushed_model:
                taskOutputArtifact:
                  producerTask: pusher
                  outputArtifactKey: pushed_model
            parameters:
              input_base:
                componentInputParameter: data_dir
              steps:
                componentInputParameter: steps
          cachingOptions: {}
          retryPolicy:
            maxRetryCount: 2
            backoffDuration: 30s
            backoffFactor: 2
            backoffMaxDuration: 31536000s
deploymentSpec:
  executors:
    exec-baseline-look:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Baseline", "action": "look", "class_path":
          "tfx_convoy.components.baseline.executor.Driver", "properties": {"serving_dir":
          "gs://b/r/serving"}, "integers": [], "types": {"model": "tfx.types.standard_artifacts.Model"},
          "views": [], "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
    exec-baseline:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Baseline", "action": "work", "class_path":
          "tfx_convoy.components.baseline.executor.Executor", "properties": {"serving_dir":
          "gs://b/r/serving"}, "integers": [], "types": {"model": "tfx.types.standard_artifacts.Model"},
          "views": [], "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - model
        - '{{$.outputs.artifacts[''model''].path}}'
    exec-csv-spans-look:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "CsvSpans", "action": "look", "class_path":
          "tfx_convoy.components.csv_spans.executor.Driver", "properties": {"convoy_options":
          "{\"format_version\":3,\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"csv_format\":{\"separator\":\",\",\"decimal\":\".\",\"missing\":[],\"date_formats\":{},\"required\":[\"churned\"],\"columns\":{\"Age
          (years)\":\"number\",\"fee\":\"number\",\"plan\":\"text\",\"churned\":\"text\"}},\"eval_one_in\":5}"},
          "integers": [], "types": {"examples": "tfx.types.standard_artifacts.Examples"},
          "views": [], "beam_args": ["--runner=FnApiRunner", "--sdk_container_image=unused"],
          "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
    exec-csv-spans:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "CsvSpans", "action": "work", "class_path":
          "tfx_convoy.components.csv_spans.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":3,\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"csv_format\":{\"separator\":\",\",\"decimal\":\".\",\"missing\":[],\"date_formats\":{},\"required\":[\"churned\"],\"columns\":{\"Age
          (years)\":\"number\",\"fee\":\"number\",\"plan\":\"text\",\"churned\":\"text\"}},\"eval_one_in\":5}"},
          "integers": [], "types": {"examples": "tfx.types.standard_artifacts.Examples"},
          "views": [], "beam_args": ["--runner=FnApiRunner", "--sdk_container_image=unused"],
          "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - examples
        - '{{$.outputs.artifacts[''examples''].path}}'
    exec-statistics-gen:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "StatisticsGen", "action": "work", "class_path":
          "tfx.components.statistics_gen.executor.Executor", "properties": {"exclude_splits":
          "[]"}, "integers": [], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "statistics": "tfx.types.standard_artifacts.ExampleStatistics"}, "views":
          [], "beam_args": ["--runner=FnApiRunner", "--sdk_container_image=unused"],
          "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - examples
        - '{{$.inputs.artifacts[''examples''].path}}'
        - --path
        - statistics
        - '{{$.outputs.artifacts[''statistics''].path}}'
    exec-schema-gen:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "SchemaGen", "action": "work", "class_path":
          "tfx.components.schema_gen.executor.Executor", "properties": {"infer_feature_shape":
          0, "exclude_splits": "[]"}, "integers": [], "types": {"statistics": "tfx.types.standard_artifacts.ExampleStatistics",
          "schema": "tfx.types.standard_artifacts.Schema"}, "views": [], "beam_args":
          [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - statistics
        - '{{$.inputs.artifacts[''statistics''].path}}'
        - --path
        - schema
        - '{{$.outputs.artifacts[''schema''].path}}'
    exec-transform:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Transform", "action": "work", "class_path":
          "tfx.components.transform.executor.Executor", "properties": {"force_tf_compat_v1":
          0, "custom_config": "null", "disable_statistics": 1}, "integers": [], "types":
          {"examples": "tfx.types.standard_artifacts.Examples", "schema": "tfx.types.standard_artifacts.Schema",
          "transform_graph": "tfx.types.standard_artifacts.TransformGraph", "transformed_examples":
          "tfx.types.standard_artifacts.Examples", "updated_analyzer_cache": "tfx.types.standard_artifacts.TransformCache"},
          "views": [], "beam_args": ["--runner=FnApiRunner", "--sdk_container_image=unused"],
          "uses_urls": false, "module": "eNqNWftz28YR/ldumB8C1BSrh+1JOMPMMArdyVS2O5LcTEuymCNwJDEG7hDcQTKtqn97v70HHjTtRLZEArjb9367e3gabVWRiXo0HY3Go5LnEt9KlYliUh1wZ5sXQo+mT9296Whl//2jFlWtUqF1LneMy4y5JWzB0z1LVdGUkkleioztRS1Y2WjDNoLlklV5JYpcCpD7XrPru38mb97fvp3fM6PUxFFfyZXMy0rVhtViJbe1Kpk5VMTK357LQ2/RR1Fz3V7JpqwOjGsmq/aeEVKreluoR3pgticeJKbmUm9VXbolxjO2xAPfgh9ErcdMVZr438x/XtywGVuN0n1TS5GR7O8+vF3c/nqN28uVZPhZjeY7waKD4LWOV6NxuLsVwl6tV/J6fr/423vsmt/091UFl2HJ7fx2cXef+JX/wrIrxr6D7Q9mT5bRQkgGf2mmttCK6T2vBS6kYKLciCyjRY+52bNGfpTqUbIHXjQCerxdvP15cXsHitFqVIuiAUsw13n4dnwvtoyZLnlRMCnMo6o/MliOCXh/7JiYPTeMpyZ/4CZXsNUvizfzDzf3xOYJJLmB8lN2Pjk/P39JpB/zzOzp1o+v6TKrVaUa49e8olubXGq6vnz5TMZfyUxs2f5QibriNWLNwDXJVkb7akoBErOzn9g76D8N5qR/v1m5YC1eI1JLfmCmPti4LHgqYDtILhgo86Ywug1IIrCvJm8KxU0UxB878S/s59WYaV5WCO3dbDUq1I6eezqzoPwybF3HLc3rvcpTEbUWGLPlyx/G1gwXP16uTxLxS09RaQ0HOhBr7M13Prmwf69OE2x3nSLpDA96EOsSznr98jQRt44oBO9sBTdNLSKHCFOmTW3dgs+BV+YWLFzQ/N0mHE9TURmkGoGLva8NP2j2uEdsK/io9jCj8YmtiL6dGrirFmAtweBTshqxF7ie6GYDdZb/mZ/9m599Pj/7cU1qFbzcZBwB3MhsyrarUfKk6iyy18vzdTz99JzQOsevp10G8BCRSyMbcmOkWmUO9jvinILPqmu2k3sLNAOl3yM17eY2d1itHifY7MiwVCC/cs3OSTvawTaHYPeBqvkWy2B8w2UaBBoT1ztkhhaOd+yZ0w8ESxBDAkIerfK7J7nM4HxQ8deB6NJfW90TgEwlYCOEaggc+nFrHHFtiU+MSpy5Amtvq3jgLKwHaBHRVovl2UU/oshM0baRKaGKN3rPA9bc+BxGV4W0hDw58F7Z/CbLao9RKE9SGSfN0Ko6ccJDkT9h3oEi3koEhYn73godDSwax857gZUo8OdoaU/9FOixU/UhOtb5dIj9ipKgHilXuIbFoQQwDuhX1YJnei+EcRBobV83VKBhofvbD4uBJVp/9iP+C88hqQF+emI5tmZajRqzPfuBqgYUDdGDcg6zzrptTvFQklr8ILzVf6hsITj6C6JmJmXemu2Y4QRmhoJiB4NYdudUyJBbBa9RoRGZwBfVFBm1KjWlPyp6X0mnvg1BDxoa2DMleWBgE9EVO3Pi2ACx8l9dxiFG8UVWE8mHKKLTOkeFjtC5bFDDpp1+33Dtm4AZFMtTxLZmaGBQh6lpOadAR12iu5/PdKpq4ZAU8GmxE6kAYPky5kW284lrJr83XBpqAYNgY/bq4hJ5W6ENUHJGxQ88apE1qUhCfiRZXurZGw77xm0eOTybsf9Bl5KbPXlim8vciEDbr/VXDjoeqXeMwvaxE245RRF69QqQM9z5HVtA4MJrkMJ7Bh5NKeqVz3SqFKXyycl0A+NxQlf46wF7agXLERQTQtSECxQRkxBiDwgZJ1fFs4hc3pS6KembzncyaqW7mK4RBO3llAAMd/G7XFI9hujLS/oMkGlbjwCXtjGBsw0CwtKwgWSb00rpzl6UzZlAq1Hnuz0Kd0hHioHZcAsudpzcHnkt/sqsHz7lJeR390jSM0juBHUSjdmGm3TvPHoRew6fHXnrxix/gBCJVAliOogG5S2O27AoBZdBD6IcdvrH2mTd02AOXhuyxpJ0sTvSIq+SzcEhafQZkqIT+cFRs4nXxUgv6dZfKy0WdHj6MbKcSO/Y1hm0AkJGvn/Hrat+4an6Iw+1mb79mDIUSrMEio0Jn9Y2ZbtbbfKuffb6lki7PrjgG1FQU2u/JGobOYzxxJd2wljH8XNb6L14vWIeKKID8x5AE2bBOgBLq/DSA2ogT10XJKagtw0Y+mBPf91zSP9xb1I5JUJo+Gh5vPZAgrSrGiMSAFDCUYvhSJXyTQPYPUQdEfpp69tQwvFw1bYWvzdCpofE7MmpmGJnR/PR0Q4YJlHqIdk06UdhEM1Hz61ACQ28xHA2UKO3dFjzgtZdkHR6JWjltAsTVJxPpiteXWzgz3qA6TcQDTD1yDGEwmEYOEv1IBzMt0Pc94RUj5oQ3gKkhSspHnvM2Z5G2L0oTzXET+hwnwYKPictcQrFwbOvOb83grnN/fpluzKaBqbUUFiti1ybJeXHQOF7i7RUtXJqyKhc0TY7tXKMsTWKlm32LYqL3uFCymna5dAHsN7UD3Z0o/2YbAdaE2WRIRIxs1sgCWJabMb/izX7i+N6ZtdglpQ7EdEdTDnUNwBkPaYAZgHclBpYfD555Vi4QXjmjgomVNZyXuSfwWNyi5hX5TtVY0kEsMvEA9XNKx9IVnKCAnewMFmAaVP+YiGgizpMVgBC+TE7+2kjMxpFoiFQERRucq4T/kloSOsWQRwJTOnJM7OSjq0/scxxD4YaxvbSS/Sm4MaAWRy51ZE1UVUJiQnJmrYtxN6gtogAUuP4iyfrdRc19sDoZII4M76l5z5Y0j3KmISZ2kOE/7Kwb3J0AkD93NNzPNkJGtR9Qwlr4J7HUAkwgmtDmXl6Bvivv4GvbsMxujopf6Vn0ZE7ruLWxO2W3nTkGL+YdYlzgsPYKz0YqwMYW9+M27T8OurEE7RYpY7iL9WxwHqsR9xFPBL39UsynNXEYkFHQyOasDe4oD06S1RjQGjSk4iWUu0mCh5SXrCLjlQmUn5o5ajFjra55Lm5jKibvxBnVzCqOHuNRCVysT2AKjmGbF8vaLoDUtZb9LVaAT3qjoHhm0L0UixAXUSkkDvjDlp10uM/s5J5/e3mYx+GPLAcor5dQ+W0h3DIENuB6wBCaEshtsTvsANZdx4uSSa4uDtBI0cLxIegA6TIn9n1/brPEUuUJI5prziDXiYqsycSDtwu+xsHm72VHAS1IRjOm/oCecugmkhhkicn8XPyZFk9I+IjRzT+A07u5Knj1TuK+pKCM2Qw/EDYu+v36AA6qfYYcVuxeuJ4aqoyeUl+bmOvvaMn84yXv3Ui+TO7MXsU1GwnNjKA4+gYGy1QPfnsHtPzEEGp60E/EbIbpkOA8h1uUBC4fsypY1utcSdRr+ts97iVXz/joEpKvTa6g0JpjQ6+oRYAQ96OVzTrGbvAwsv3dqVd19VV98zVVDQhGPDEoI7aLS6AbU/fie6eE5vWqXOKktwcbkM62YiJiovZxeQ8jloiSIUH8cnTin1d9TdpQTw0qZXhBSa2v1h29hTacnTzHvUNxYFAnJR1UESRj1ChR2gP+gcpRbGBC073aLZbcVHRLpxc+2/DFmZBJQbx4S2sHuwbEee2cJzswsYfZopP9CohnD4Z1/QIbU71assu8o+luXvk1eLt/DdHOtK4TJRMRKXSvYvG8dc3L3hdHO6MquilylELbotmUqhdQgFCFYBKNSoCsJiuKvgSvbeYvabZXxu4LiH5E6+lZd5rmb0YvvR/x+473/iwTPd0cBCMpQXckWHsvr6Z390t7vovRKTqvT852MJuX4643MfKi87D7UQVTo/+zKkKHdy602V3SLARdLqs2Tv+Dtm/z5Eo0LhycqPsobmSu9NnZe4LtT50DrymaKVNMKzLUClEpnuRisy14+nx1OpOQQLZGfNmWV7QiEYH/N9YQ2cN9iXA1r+4kPRCKY77J4r9FPw2vlCxCl6yKtgQhhPp/JTe6fGaSox1osPpEyFtwU9tDQFUSPy+NAPQ9KNET7geTH6rY7TdZYvs9kmLw32McrhEL7Z2pcozKhNepjjAnqnz1B5HOFr+xmT+4TryTR5vUjsYDBf8nEv0P9c1DCWkQVE7hPVdboUzCvf21CsftRr6t17URqU9OjYnHZeZ/zzCSSK3kqPn5/8D/YPnLA=="}'
        - --executor-input
        - '{{$}}'
        - --path
        - examples
        - '{{$.inputs.artifacts[''examples''].path}}'
        - --path
        - schema
        - '{{$.inputs.artifacts[''schema''].path}}'
        - --path
        - transform_graph
        - '{{$.outputs.artifacts[''transform_graph''].path}}'
        - --path
        - transformed_examples
        - '{{$.outputs.artifacts[''transformed_examples''].path}}'
        - --path
        - updated_analyzer_cache
        - '{{$.outputs.artifacts[''updated_analyzer_cache''].path}}'
    exec-trainer:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Trainer", "action": "work", "class_path":
          "tfx_convoy.components.trainer.executor.Executor", "properties": {"train_args":
          "{}", "eval_args": "{}", "custom_config": "null", "convoy_options": "{\"format_version\":3,\"recipe\":{\"label_key\":\"label\",\"sample_weight_key\":null,\"global_batch_size\":256,\"class_weight\":null,\"rate_scaling\":\"none\",\"warmup_steps\":0,\"eval_every_steps\":100,\"seed\":0},\"legacy_keras\":null,\"epochs\":null,\"distribution\":{\"workers\":1,\"devices_per_worker\":null,\"shards\":null,\"min_workers\":null,\"strategy\":\"auto\",\"mesh\":null,\"deterministic_ops\":false,\"xla\":true,\"shared_memory\":true,\"compression\":\"none\",\"update\":\"whole\",\"share_fit\":true,\"private_network\":true},\"checkpoints\":{\"every_steps\":null,\"keep\":3,\"in_memory\":true},\"recovery\":{\"max_restarts\":5,\"hang_timeout_seconds\":60.0,\"startup_timeout_seconds\":600.0,\"node_timeout_seconds\":15.0,\"node_grace_seconds\":null},\"run_storage\":{\"root\":\"gs://b/r/runs\",\"after_success\":\"delete\"},\"diagnostics\":{\"profile_steps\":null,\"audit_steps\":null},\"packing\":{\"cache_dir\":null,\"cache_size_gb\":null,\"beam_args\":null},\"launcher\":null}"},
          "integers": ["steps", "workers"], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "transform_graph": "tfx.types.standard_artifacts.TransformGraph", "base_model":
          "tfx.types.standard_artifacts.Model", "model": "tfx.types.standard_artifacts.Model",
          "model_run": "tfx.types.standard_artifacts.ModelRun"}, "views": ["training_metrics",
          "report"], "beam_args": [], "uses_urls": false, "module": "eNqNWftz28YR/ldumB8C1BSrh+1JOMPMMArdyVS2O5LcTEuymCNwJDEG7hDcQTKtqn97v70HHjTtRLZEArjb9367e3gabVWRiXo0HY3Go5LnEt9KlYliUh1wZ5sXQo+mT9296Whl//2jFlWtUqF1LneMy4y5JWzB0z1LVdGUkkleioztRS1Y2WjDNoLlklV5JYpcCpD7XrPru38mb97fvp3fM6PUxFFfyZXMy0rVhtViJbe1Kpk5VMTK357LQ2/RR1Fz3V7JpqwOjGsmq/aeEVKreluoR3pgticeJKbmUm9VXbolxjO2xAPfgh9ErcdMVZr438x/XtywGVuN0n1TS5GR7O8+vF3c/nqN28uVZPhZjeY7waKD4LWOV6NxuLsVwl6tV/J6fr/423vsmt/091UFl2HJ7fx2cXef+JX/wrIrxr6D7Q9mT5bRQkgGf2mmttCK6T2vBS6kYKLciCyjRY+52bNGfpTqUbIHXjQCerxdvP15cXsHitFqVIuiAUsw13n4dnwvtoyZLnlRMCnMo6o/MliOCXh/7JiYPTeMpyZ/4CZXsNUvizfzDzf3xOYJJLmB8lN2Pjk/P39JpB/zzOzp1o+v6TKrVaUa49e8olubXGq6vnz5TMZfyUxs2f5QibriNWLNwDXJVkb7akoBErOzn9g76D8N5qR/v1m5YC1eI1JLfmCmPti4LHgqYDtILhgo86Ywug1IIrCvJm8KxU0UxB878S/s59WYaV5WCO3dbDUq1I6eezqzoPwybF3HLc3rvcpTEbUWGLPlyx/G1gwXP16uTxLxS09RaQ0HOhBr7M13Prmwf69OE2x3nSLpDA96EOsSznr98jQRt44oBO9sBTdNLSKHCFOmTW3dgs+BV+YWLFzQ/N0mHE9TURmkGoGLva8NP2j2uEdsK/io9jCj8YmtiL6dGrirFmAtweBTshqxF7ie6GYDdZb/mZ/9m599Pj/7cU1qFbzcZBwB3MhsyrarUfKk6iyy18vzdTz99JzQOsevp10G8BCRSyMbcmOkWmUO9jvinILPqmu2k3sLNAOl3yM17eY2d1itHifY7MiwVCC/cs3OSTvawTaHYPeBqvkWy2B8w2UaBBoT1ztkhhaOd+yZ0w8ESxBDAkIerfK7J7nM4HxQ8deB6NJfW90TgEwlYCOEaggc+nFrHHFtiU+MSpy5Amtvq3jgLKwHaBHRVovl2UU/oshM0baRKaGKN3rPA9bc+BxGV4W0hDw58F7Z/CbLao9RKE9SGSfN0Ko6ccJDkT9h3oEi3koEhYn73godDSwax857gZUo8OdoaU/9FOixU/UhOtb5dIj9ipKgHilXuIbFoQQwDuhX1YJnei+EcRBobV83VKBhofvbD4uBJVp/9iP+C88hqQF+emI5tmZajRqzPfuBqgYUDdGDcg6zzrptTvFQklr8ILzVf6hsITj6C6JmJmXemu2Y4QRmhoJiB4NYdudUyJBbBa9RoRGZwBfVFBm1KjWlPyp6X0mnvg1BDxoa2DMleWBgE9EVO3Pi2ACx8l9dxiFG8UVWE8mHKKLTOkeFjtC5bFDDpp1+33Dtm4AZFMtTxLZmaGBQh6lpOadAR12iu5/PdKpq4ZAU8GmxE6kAYPky5kW284lrJr83XBpqAYNgY/bq4hJ5W6ENUHJGxQ88apE1qUhCfiRZXurZGw77xm0eOTybsf9Bl5KbPXlim8vciEDbr/VXDjoeqXeMwvaxE245RRF69QqQM9z5HVtA4MJrkMJ7Bh5NKeqVz3SqFKXyycl0A+NxQlf46wF7agXLERQTQtSECxQRkxBiDwgZJ1fFs4hc3pS6KembzncyaqW7mK4RBO3llAAMd/G7XFI9hujLS/oMkGlbjwCXtjGBsw0CwtKwgWSb00rpzl6UzZlAq1Hnuz0Kd0hHioHZcAsudpzcHnkt/sqsHz7lJeR390jSM0juBHUSjdmGm3TvPHoRew6fHXnrxix/gBCJVAliOogG5S2O27AoBZdBD6IcdvrH2mTd02AOXhuyxpJ0sTvSIq+SzcEhafQZkqIT+cFRs4nXxUgv6dZfKy0WdHj6MbKcSO/Y1hm0AkJGvn/Hrat+4an6Iw+1mb79mDIUSrMEio0Jn9Y2ZbtbbfKuffb6lki7PrjgG1FQU2u/JGobOYzxxJd2wljH8XNb6L14vWIeKKID8x5AE2bBOgBLq/DSA2ogT10XJKagtw0Y+mBPf91zSP9xb1I5JUJo+Gh5vPZAgrSrGiMSAFDCUYvhSJXyTQPYPUQdEfpp69tQwvFw1bYWvzdCpofE7MmpmGJnR/PR0Q4YJlHqIdk06UdhEM1Hz61ACQ28xHA2UKO3dFjzgtZdkHR6JWjltAsTVJxPpiteXWzgz3qA6TcQDTD1yDGEwmEYOEv1IBzMt0Pc94RUj5oQ3gKkhSspHnvM2Z5G2L0oTzXET+hwnwYKPictcQrFwbOvOb83grnN/fpluzKaBqbUUFiti1ybJeXHQOF7i7RUtXJqyKhc0TY7tXKMsTWKlm32LYqL3uFCymna5dAHsN7UD3Z0o/2YbAdaE2WRIRIxs1sgCWJabMb/izX7i+N6ZtdglpQ7EdEdTDnUNwBkPaYAZgHclBpYfD555Vi4QXjmjgomVNZyXuSfwWNyi5hX5TtVY0kEsMvEA9XNKx9IVnKCAnewMFmAaVP+YiGgizpMVgBC+TE7+2kjMxpFoiFQERRucq4T/kloSOsWQRwJTOnJM7OSjq0/scxxD4YaxvbSS/Sm4MaAWRy51ZE1UVUJiQnJmrYtxN6gtogAUuP4iyfrdRc19sDoZII4M76l5z5Y0j3KmISZ2kOE/7Kwb3J0AkD93NNzPNkJGtR9Qwlr4J7HUAkwgmtDmXl6Bvivv4GvbsMxujopf6Vn0ZE7ruLWxO2W3nTkGL+YdYlzgsPYKz0YqwMYW9+M27T8OurEE7RYpY7iL9WxwHqsR9xFPBL39UsynNXEYkFHQyOasDe4oD06S1RjQGjSk4iWUu0mCh5SXrCLjlQmUn5o5ajFjra55Lm5jKibvxBnVzCqOHuNRCVysT2AKjmGbF8vaLoDUtZb9LVaAT3qjoHhm0L0UixAXUSkkDvjDlp10uM/s5J5/e3mYx+GPLAcor5dQ+W0h3DIENuB6wBCaEshtsTvsANZdx4uSSa4uDtBI0cLxIegA6TIn9n1/brPEUuUJI5prziDXiYqsycSDtwu+xsHm72VHAS1IRjOm/oCecugmkhhkicn8XPyZFk9I+IjRzT+A07u5Knj1TuK+pKCM2Qw/EDYu+v36AA6qfYYcVuxeuJ4aqoyeUl+bmOvvaMn84yXv3Ui+TO7MXsU1GwnNjKA4+gYGy1QPfnsHtPzEEGp60E/EbIbpkOA8h1uUBC4fsypY1utcSdRr+ts97iVXz/joEpKvTa6g0JpjQ6+oRYAQ96OVzTrGbvAwsv3dqVd19VV98zVVDQhGPDEoI7aLS6AbU/fie6eE5vWqXOKktwcbkM62YiJiovZxeQ8jloiSIUH8cnTin1d9TdpQTw0qZXhBSa2v1h29hTacnTzHvUNxYFAnJR1UESRj1ChR2gP+gcpRbGBC073aLZbcVHRLpxc+2/DFmZBJQbx4S2sHuwbEee2cJzswsYfZopP9CohnD4Z1/QIbU71assu8o+luXvk1eLt/DdHOtK4TJRMRKXSvYvG8dc3L3hdHO6MquilylELbotmUqhdQgFCFYBKNSoCsJiuKvgSvbeYvabZXxu4LiH5E6+lZd5rmb0YvvR/x+473/iwTPd0cBCMpQXckWHsvr6Z390t7vovRKTqvT852MJuX4643MfKi87D7UQVTo/+zKkKHdy602V3SLARdLqs2Tv+Dtm/z5Eo0LhycqPsobmSu9NnZe4LtT50DrymaKVNMKzLUClEpnuRisy14+nx1OpOQQLZGfNmWV7QiEYH/N9YQ2cN9iXA1r+4kPRCKY77J4r9FPw2vlCxCl6yKtgQhhPp/JTe6fGaSox1osPpEyFtwU9tDQFUSPy+NAPQ9KNET7geTH6rY7TdZYvs9kmLw32McrhEL7Z2pcozKhNepjjAnqnz1B5HOFr+xmT+4TryTR5vUjsYDBf8nEv0P9c1DCWkQVE7hPVdboUzCvf21CsftRr6t17URqU9OjYnHZeZ/zzCSSK3kqPn5/8D/YPnLA=="}'
        - --executor-input
        - '{{$}}'
        - --path
        - examples
        - '{{$.inputs.artifacts[''examples''].path}}'
        - --path
        - transform_graph
        - '{{$.inputs.artifacts[''transform_graph''].path}}'
        - --path
        - base_model
        - '{{$.inputs.artifacts[''base_model''].path}}'
        - --path
        - model
        - '{{$.outputs.artifacts[''model''].path}}'
        - --path
        - model_run
        - '{{$.outputs.artifacts[''model_run''].path}}'
        - --path
        - training_metrics
        - '{{$.outputs.artifacts[''training_metrics''].path}}'
        - --path
        - report
        - '{{$.outputs.artifacts[''report''].path}}'
    exec-serving-check-look:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "ServingCheck", "action": "look", "class_path":
          "tfx_convoy.components.serving_check.executor.Driver", "properties": {"convoy_options":
          "{\"format_version\":1,\"label_keys\":[],\"split\":\"eval\",\"serving_dir\":\"gs://b/r/serving\",\"demands\":{\"signature\":\"serving_default\",\"max_latency_ms\":null,\"max_size_mb\":null,\"allow_xla\":false,\"allow_breaking_change\":false,\"timeout_seconds\":600.0}}"},
          "integers": [], "types": {"model": "tfx.types.standard_artifacts.Model",
          "examples": "tfx.types.standard_artifacts.Examples", "blessing": "tfx.types.standard_artifacts.InfraBlessing"},
          "views": [], "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
    exec-serving-check:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "ServingCheck", "action": "work", "class_path":
          "tfx_convoy.components.serving_check.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":1,\"label_keys\":[],\"split\":\"eval\",\"serving_dir\":\"gs://b/r/serving\",\"demands\":{\"signature\":\"serving_default\",\"max_latency_ms\":null,\"max_size_mb\":null,\"allow_xla\":false,\"allow_breaking_change\":false,\"timeout_seconds\":600.0}}"},
          "integers": [], "types": {"model": "tfx.types.standard_artifacts.Model",
          "examples": "tfx.types.standard_artifacts.Examples", "blessing": "tfx.types.standard_artifacts.InfraBlessing"},
          "views": [], "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - model
        - '{{$.inputs.artifacts[''model''].path}}'
        - --path
        - examples
        - '{{$.inputs.artifacts[''examples''].path}}'
        - --path
        - blessing
        - '{{$.outputs.artifacts[''blessing''].path}}'
    exec-evaluator:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Evaluator", "action": "work", "class_path":
          "tfx_convoy.components.evaluator.executor.Executor", "properties": {"eval_config":
          "{\n  \"metrics_specs\": [\n    {\n      \"metrics\": [\n        {\n          \"class_name\":
          \"AUC\",\n          \"per_slice_thresholds\": [\n            {\n              \"slicing_specs\":
          [\n                {}\n              ],\n              \"threshold\": {\n                \"change_threshold\":
          {\n                  \"absolute\": -0.01,\n                  \"direction\":
          \"HIGHER_IS_BETTER\"\n                },\n                \"value_threshold\":
          {\n                  \"lower_bound\": 0.989\n                }\n              }\n            }\n          ]\n        },\n        {\n          \"class_name\":
          \"BinaryAccuracy\"\n        },\n        {\n          \"class_name\": \"BinaryCrossentropy\"\n        },\n        {\n          \"class_name\":
          \"ExampleCount\"\n        },\n        {\n          \"class_name\": \"NotProbabilities\",\n          \"module\":
          \"tfx_convoy.pipelines.guards\",\n          \"per_slice_thresholds\": [\n            {\n              \"slicing_specs\":
          [\n                {}\n              ],\n              \"threshold\": {\n                \"value_threshold\":
          {\n                  \"upper_bound\": 0.0\n                }\n              }\n            }\n          ]\n        }\n      ]\n    }\n  ],\n  \"model_specs\":
          [\n    {\n      \"label_key\": \"label\",\n      \"preprocessing_function_names\":
          [\n        \"transform_features\"\n      ],\n      \"signature_name\": \"serving_default\"\n    }\n  ],\n  \"slicing_specs\":
          [\n    {}\n  ]\n}", "fairness_indicator_thresholds": "null", "example_splits":
          "null"}, "integers": [], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "model": "tfx.types.standard_artifacts.Model", "baseline_model": "tfx.types.standard_artifacts.Model",
          "evaluation": "tfx.types.standard_artifacts.ModelEvaluation", "blessing":
          "tfx.types.standard_artifacts.ModelBlessing"}, "views": ["evaluation_metrics",
          "verdict"], "beam_args": ["--runner=FnApiRunner", "--sdk_container_image=unused"],
          "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - examples
        - '{{$.inputs.artifacts[''examples''].path}}'
        - --path
        - model
        - '{{$.inputs.artifacts[''model''].path}}'
        - --path
        - baseline_model
        - '{{$.inputs.artifacts[''baseline_model''].path}}'
        - --path
        - evaluation
        - '{{$.outputs.artifacts[''evaluation''].path}}'
        - --path
        - blessing
        - '{{$.outputs.artifacts[''blessing''].path}}'
        - --path
        - evaluation_metrics
        - '{{$.outputs.artifacts[''evaluation_metrics''].path}}'
        - --path
        - verdict
        - '{{$.outputs.artifacts[''verdict''].path}}'
    exec-pusher:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Pusher", "action": "work", "class_path":
          "tfx_convoy.components.pusher.executor.Executor", "properties": {"push_destination":
          "{\n  \"filesystem\": {\n    \"base_directory\": \"gs://b/r/serving\"\n  }\n}",
          "custom_config": "null", "convoy_options": "{\"format_version\":1,\"promotion\":{\"label\":\"stable\",\"model_name\":\"churn\",\"config_file\":null,\"served_from\":null,\"keep\":5,\"server\":null,\"config_poll_seconds\":1.0}}"},
          "integers": [], "types": {"model": "tfx.types.standard_artifacts.Model",
          "model_blessing": "tfx.types.standard_artifacts.ModelBlessing", "infra_blessing":
          "tfx.types.standard_artifacts.InfraBlessing", "pushed_model": "tfx.types.standard_artifacts.PushedModel"},
          "views": [], "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - model
        - '{{$.inputs.artifacts[''model''].path}}'
        - --path
        - model_blessing
        - '{{$.inputs.artifacts[''model_blessing''].path}}'
        - --path
        - infra_blessing
        - '{{$.inputs.artifacts[''infra_blessing''].path}}'
        - --path
        - pushed_model
        - '{{$.outputs.artifacts[''pushed_model''].path}}'
    exec-logbook:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Logbook", "action": "work", "class_path":
          "tfx_convoy.components.logbook.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":1,\"folder\":\"gs://b/r\",\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"recipe\":\"32a6770037e587817707eeb86ca42a62cf00ac8b316e5d2afa474ce3d1b6b298\"}"},
          "integers": ["steps"], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "pushed_model": "tfx.types.standard_artifacts.PushedModel"}, "views": [],
          "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
        - --path
        - examples
        - '{{$.inputs.artifacts[''examples''].path}}'
        - --path
        - pushed_model
        - '{{$.inputs.artifacts[''pushed_model''].path}}'
    exec-check-news:
      container:
        image: example.invalid/i
        env:
        - name: TFX_CONVOY_RETRIES
          value: '2'
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Logbook", "action": "check news", "class_path":
          "tfx_convoy.components.logbook.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":1,\"folder\":\"gs://b/r\",\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"recipe\":\"32a6770037e587817707eeb86ca42a62cf00ac8b316e5d2afa474ce3d1b6b298\"}"},
          "integers": ["steps"], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "pushed_model": "tfx.types.standard_artifacts.PushedModel"}, "views": [],
          "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
