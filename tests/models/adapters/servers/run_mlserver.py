"""MLServer with its scikit-learn runtime."""

import json
import os
import sys
from pathlib import Path

import joblib
import pipelines

settings = {"host": "127.0.0.1", "parallel_workers": 0, "metrics_endpoint": None}
settings |= {"http_port": sys.argv[1], "grpc_port": sys.argv[2]}
Path("settings.json").write_text(json.dumps(settings))
for name in pipelines.NAMES:
    Path(name).mkdir()
    joblib.dump(pipelines.build(name)[0], Path(name, "model.joblib"))
    runtime = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
    runtime["parameters"] = {"uri": "model.joblib"}
    Path(name, "model-settings.json").write_text(json.dumps(runtime))
os.execvp("mlserver", ["mlserver", "start", "."])
