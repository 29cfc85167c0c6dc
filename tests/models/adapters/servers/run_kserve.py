"""KServe's Python server, reading and answering requests with KServe's own helpers."""

import sys

import kserve
import pipelines
from kserve.protocol.rest.server import RESTServer
from kserve.utils.utils import get_predict_input, get_predict_response

port, explainer_host = sys.argv[1:]


class Classifier(kserve.Model):
    def __init__(self, name):
        super().__init__(name)
        self.pipeline, _ = pipelines.build(name)
        self.explainer_host, self.use_ssl, self.ready = explainer_host, False, True

    def predict(self, payload, headers=None):
        chances = self.pipeline.predict_proba(get_predict_input(payload))
        return get_predict_response(payload, chances, self.name)


# A model has a client for its explainer only if it is told of a predictor too.
itself = kserve.PredictorConfig(predictor_host=f"127.0.0.1:{port}")
server = kserve.ModelServer(enable_grpc=False, predictor_config=itself)
for name in pipelines.NAMES:
    server.register_model(Classifier(name))
# `server.start` would listen on every interface.
rest = RESTServer(
    "kserve.model_server:app", server.dataplane, server.model_repository_extension, int(port)
)
rest.config.host = "127.0.0.1"
rest.run()
