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
        description: Holds the CSV files.
      steps:
        parameterType: NUMBER_INTEGER
        defaultValue: 500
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
          backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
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
            backoffMaxDuration: 3600s
deploymentSpec:
  executors:
    exec-baseline-look:
      container:
        image: example.invalid/i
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
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "CsvSpans", "action": "look", "class_path":
          "tfx_convoy.components.csv_spans.executor.Driver", "properties": {"convoy_options":
          "{\"format_version\":1,\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"csv_format\":{\"separator\":\",\",\"decimal\":\".\",\"missing\":[],\"required\":[\"churned\"],\"columns\":{\"Age
          (years)\":\"number\",\"fee\":\"number\",\"plan\":\"text\",\"churned\":\"text\"}}}"},
          "integers": [], "types": {"examples": "tfx.types.standard_artifacts.Examples"},
          "views": [], "beam_args": ["--runner=FnApiRunner", "--sdk_container_image=unused"],
          "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
    exec-csv-spans:
      container:
        image: example.invalid/i
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "CsvSpans", "action": "work", "class_path":
          "tfx_convoy.components.csv_spans.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":1,\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"csv_format\":{\"separator\":\",\",\"decimal\":\".\",\"missing\":[],\"required\":[\"churned\"],\"columns\":{\"Age
          (years)\":\"number\",\"fee\":\"number\",\"plan\":\"text\",\"churned\":\"text\"}}}"},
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
          "uses_urls": false, "module": "eNqVVvtv2zYQ/lcI9YdJqCLE6wObAQ/wMm8olrRDkg7YLE+gpVNEVCI1korrGv7fd3zo4dQtOht5kDzed4/v7ngISlEXIIN5EMRBQxnH/xpRQJ20e9wpWQ0qmB/GvXmQ2u8fElopclCK8QdCeUGcCFnRvCK5qLuGE04bKEgFEkjTKU22QBgnLWuhZhxQ3XeKXN39mf367vZmeU+0EInTnvKUs6YVUhMJKS+laIjetwbKby/5fiL0ASRVw0oDV0KWtdgRqoguzxxkWlKuSiEbJ6KNsuvlz6trsiBpkFed5FAYQ96+v1ndvrnC7XXKCX7SYPkAJNwDlSpKg7jfLQHsapPyq+X96rd3eGt5Pb3X1pT3IrfL29XdfeYl/0KxF4Q8w0DudWXcVACcYPAVESWaTVRFJeCCA4FmC0VhhHZMV6TjH7jYcfJI6w6U8SPlBZSkBKo7CaHLxZwoLSNy8ZP5O+8tMt+lTRPRFdXkdxNHQvMcWq1im1a7rzTdK7Kr0BChMZ8+wQr/4lUhycOYOaNZAkJzBPiYpQF5jutEddswDdb/LC/+phefLi9+3GAoSE2bbUFJKTpezEmZBtlByCK06/XlJpp/PGZGzuFFo3cFphJC5/PcsMH6psvk3ub4xMN3GDQriTiSgCGoFLvYhe/SmG+k7CHlGN5W70kOdX3iEisJQ65jJHjeA8cG8K5FIoCDjTyu+WCqsh0rAFP7RMrfThgvWG60+HWvdO3X1scMM98CxiIms000qncyTrmyyhMtMheWHjo6yQYKIoWMtsH89YXV2Qe1nRZ1VnLPHQwwGqrXyJzYhHpjYz1uDVHfePc99Yx1hzSo6RbqNJgT+08mytBZ6ZWvbdltoujoL2MaLCOxVfjim7vSmKQGW4mhHpZuhb0FsK6GwKhcOGiHgrWdqJzWkGF4PmX2dIA2OIg8Xu4tX/fVYySijQtzXrM22+4zG73Q4cTk4lVMXkWf2z5pAvNvA9AJ+tR2GjIsvIy2bY1YIqfbrqZyH45KzOc0hs6R+FSklPBvBzzfZ7oymcdWv3jSd57c4F2TCfGYbbv8A2i1mD05t9ZkZioYwMWJDxPRU971Lo88G53KsBCVYxrX8FGPpTzSC39tTur5Gk0jlOwodm+sR2zsjXgEV9hDc8TRYnTjUDF9S4JlCofdBJxU1BKoOde7DtiMDicOHrNBuWHzydmXMn8cnbbz8ayrdnolN+bc+8k40gC5hXWtbRUdsVY3n3OsoW3o7Yj7Ypn2IKfHsQPVOKA3ZjMMo9iqWVj7xysWMkHyAS9Cd6Gme5AqufXNI5zFURROVUcT+lvheLDwy6mOEqahUeH/sLfANwAs0oBx/fqlGQvnHFDsk+m5HiUZBn0mOo2KkolFRtQUtNHg8/iczL4lFqueCaHREZMfvC32+HxwKlZgzQ5eeUVXgucUBzz+hFFoAae9pEMcjGbHGfIAwwm4g9dROHz9MiYvvo+m4TsP8YvtFFYFjvRcs0eqmeAYRwl1N4QR+e7uZwcHe0yDKHRbpwVtuhS2gCLsaXoKJ0WLoQ4vk9lw3c+YZ+Qei9DlAaepLcm8MgMVXzl2pbCt8yLBJ9T18u5udTd9PnExeW3tsZ/4p1RfYMN46V8Fw1z6ytsAa9A/adwLoZ8rb+lbfCBUDFuK0qJ1tiKXGMekn+sXqN72mbAfzAvifVjPzOxOLuOvyZj5fmlk8HVKNb6UuHkrRtFkOj8Ju+0fsc/515qJbTwDKezJFzJniTJ7QhLFHhrBioEnSBOgxYQb0QQm8UaiA7SgjbmUBlvGTbXlUigFXCM/9uagAS1ZrhZrZ4RfJsv3V6EHol2OOJtT9lmclAfH438QV0EC"}'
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
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Trainer", "action": "work", "class_path":
          "tfx_convoy.components.trainer.executor.Executor", "properties": {"train_args":
          "{}", "eval_args": "{}", "custom_config": "null", "convoy_options": "{\"format_version\":1,\"recipe\":{\"label_key\":\"label\",\"sample_weight_key\":null,\"global_batch_size\":64,\"class_weight\":null,\"rate_scaling\":\"none\",\"warmup_steps\":0,\"eval_every_steps\":null,\"seed\":0},\"legacy_keras\":null,\"epochs\":null,\"distribution\":{\"workers\":1,\"devices_per_worker\":null,\"strategy\":\"auto\",\"mesh\":null,\"deterministic_ops\":false,\"xla\":true,\"shared_memory\":true,\"compression\":\"none\",\"private_network\":true},\"checkpoints\":{\"every_steps\":null,\"keep\":3},\"recovery\":{\"max_restarts\":5,\"hang_timeout_seconds\":60.0,\"startup_timeout_seconds\":600.0},\"run_storage\":{\"root\":\"gs://b/r/runs\",\"after_success\":\"delete\"},\"diagnostics\":{\"profile_steps\":null,\"audit_steps\":null},\"launcher\":null}"},
          "integers": ["steps", "workers"], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "transform_graph": "tfx.types.standard_artifacts.TransformGraph", "base_model":
          "tfx.types.standard_artifacts.Model", "model": "tfx.types.standard_artifacts.Model",
          "model_run": "tfx.types.standard_artifacts.ModelRun"}, "views": ["training_metrics",
          "report"], "beam_args": [], "uses_urls": false, "module": "eNqVVvtv2zYQ/lcI9YdJqCLE6wObAQ/wMm8olrRDkg7YLE+gpVNEVCI1korrGv7fd3zo4dQtOht5kDzed4/v7ngISlEXIIN5EMRBQxnH/xpRQJ20e9wpWQ0qmB/GvXmQ2u8fElopclCK8QdCeUGcCFnRvCK5qLuGE04bKEgFEkjTKU22QBgnLWuhZhxQ3XeKXN39mf367vZmeU+0EInTnvKUs6YVUhMJKS+laIjetwbKby/5fiL0ASRVw0oDV0KWtdgRqoguzxxkWlKuSiEbJ6KNsuvlz6trsiBpkFed5FAYQ96+v1ndvrnC7XXKCX7SYPkAJNwDlSpKg7jfLQHsapPyq+X96rd3eGt5Pb3X1pT3IrfL29XdfeYl/0KxF4Q8w0DudWXcVACcYPAVESWaTVRFJeCCA4FmC0VhhHZMV6TjH7jYcfJI6w6U8SPlBZSkBKo7CaHLxZwoLSNy8ZP5O+8tMt+lTRPRFdXkdxNHQvMcWq1im1a7rzTdK7Kr0BChMZ8+wQr/4lUhycOYOaNZAkJzBPiYpQF5jutEddswDdb/LC/+phefLi9+3GAoSE2bbUFJKTpezEmZBtlByCK06/XlJpp/PGZGzuFFo3cFphJC5/PcsMH6psvk3ub4xMN3GDQriTiSgCGoFLvYhe/SmG+k7CHlGN5W70kOdX3iEisJQ65jJHjeA8cG8K5FIoCDjTyu+WCqsh0rAFP7RMrfThgvWG60+HWvdO3X1scMM98CxiIms000qncyTrmyyhMtMheWHjo6yQYKIoWMtsH89YXV2Qe1nRZ1VnLPHQwwGqrXyJzYhHpjYz1uDVHfePc99Yx1hzSo6RbqNJgT+08mytBZ6ZWvbdltoujoL2MaLCOxVfjim7vSmKQGW4mhHpZuhb0FsK6GwKhcOGiHgrWdqJzWkGF4PmX2dIA2OIg8Xu4tX/fVYySijQtzXrM22+4zG73Q4cTk4lVMXkWf2z5pAvNvA9AJ+tR2GjIsvIy2bY1YIqfbrqZyH45KzOc0hs6R+FSklPBvBzzfZ7oymcdWv3jSd57c4F2TCfGYbbv8A2i1mD05t9ZkZioYwMWJDxPRU971Lo88G53KsBCVYxrX8FGPpTzSC39tTur5Gk0jlOwodm+sR2zsjXgEV9hDc8TRYnTjUDF9S4JlCofdBJxU1BKoOde7DtiMDicOHrNBuWHzydmXMn8cnbbz8ayrdnolN+bc+8k40gC5hXWtbRUdsVY3n3OsoW3o7Yj7Ypn2IKfHsQPVOKA3ZjMMo9iqWVj7xysWMkHyAS9Cd6Gme5AqufXNI5zFURROVUcT+lvheLDwy6mOEqahUeH/sLfANwAs0oBx/fqlGQvnHFDsk+m5HiUZBn0mOo2KkolFRtQUtNHg8/iczL4lFqueCaHREZMfvC32+HxwKlZgzQ5eeUVXgucUBzz+hFFoAae9pEMcjGbHGfIAwwm4g9dROHz9MiYvvo+m4TsP8YvtFFYFjvRcs0eqmeAYRwl1N4QR+e7uZwcHe0yDKHRbpwVtuhS2gCLsaXoKJ0WLoQ4vk9lw3c+YZ+Qei9DlAaepLcm8MgMVXzl2pbCt8yLBJ9T18u5udTd9PnExeW3tsZ/4p1RfYMN46V8Fw1z6ytsAa9A/adwLoZ8rb+lbfCBUDFuK0qJ1tiKXGMekn+sXqN72mbAfzAvifVjPzOxOLuOvyZj5fmlk8HVKNb6UuHkrRtFkOj8Ju+0fsc/515qJbTwDKezJFzJniTJ7QhLFHhrBioEnSBOgxYQb0QQm8UaiA7SgjbmUBlvGTbXlUigFXCM/9uagAS1ZrhZrZ4RfJsv3V6EHol2OOJtT9lmclAfH438QV0EC"}'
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
          {\n                  \"lower_bound\": 0.55\n                }\n              }\n            }\n          ]\n        },\n        {\n          \"class_name\":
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
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Logbook", "action": "work", "class_path":
          "tfx_convoy.components.logbook.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":1,\"folder\":\"gs://b/r\",\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"recipe\":\"ce8fe8283d95ffcc5d0f81096024331ed751a45e9b2c7cd8e5e04fea5166e028\"}"},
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
        command:
        - python3
        - -P
        - -m
        - tfx_convoy.pipelines.remote.task
        args:
        - --step
        - '{"format_version": 1, "component": "Logbook", "action": "check news", "class_path":
          "tfx_convoy.components.logbook.executor.Executor", "properties": {"convoy_options":
          "{\"format_version\":1,\"folder\":\"gs://b/r\",\"spans\":{\"pattern\":\"{SPAN}.csv\",\"newest\":7,\"marker\":null,\"warm_start\":true,\"max_drift\":0.25,\"may_drift\":[],\"accepted\":[],\"skipped\":[]},\"recipe\":\"ce8fe8283d95ffcc5d0f81096024331ed751a45e9b2c7cd8e5e04fea5166e028\"}"},
          "integers": ["steps"], "types": {"examples": "tfx.types.standard_artifacts.Examples",
          "pushed_model": "tfx.types.standard_artifacts.PushedModel"}, "views": [],
          "beam_args": [], "uses_urls": false, "module": null}'
        - --executor-input
        - '{{$}}'
