# SERVING_DIR="$PWD/runs/taxi/serving" docker compose -f serving/compose.yaml up
services:
  serving:
    image: tensorflow/serving:2.20.0
    init: true
    restart: unless-stopped
    entrypoint: [tensorflow_model_server]
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=${SERVING_DIR:?set it to the absolute path that Pusher pushes to}/models.config
      - --model_config_file_poll_wait_seconds=1
      - --allow_version_labels_for_unavailable_models=true
      - --max_num_load_retries=0
      - --monitoring_config_file=/config/monitoring.config
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      # At the same path inside, because models.config names it.
      - type: bind
        source: ${SERVING_DIR}
        target: ${SERVING_DIR}
        read_only: true
      - type: bind
        source: ./config
        target: /config
        read_only: true
