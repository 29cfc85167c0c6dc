"""`mlflow models serve`, for one method of one pipeline."""

import os
import sys

import mlflow.sklearn
import pipelines

port, name, method = sys.argv[1:]
mlflow.sklearn.save_model(
    pipelines.build(name)[0],
    "saved",
    pyfunc_predict_fn=method,
    pip_requirements=[],
    serialization_format="cloudpickle",
)
command = f"mlflow models serve -m saved --env-manager local -h 127.0.0.1 -p {port}"
os.execvp("mlflow", command.split())
