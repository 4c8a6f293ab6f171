enabled: true
uri: null  # MLFLOW_TRACKING_URI, or else mlflow.db in the working directory
experiment: null  # MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, or else qpipe
