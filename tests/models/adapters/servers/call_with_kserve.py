"""Asks for readiness and an explanation with KServe's client, and prints both as JSON."""

import asyncio
import json
import sys

from kserve import InferenceRESTClient, RESTConfig


async def main(url, model, authorization, body):
    headers = {"Authorization": authorization}
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        is_ready = await client.is_model_ready(url, model, headers=headers)
        answer = await client.explain(url, model, json.loads(body), headers=headers)
    print(json.dumps([is_ready, answer]))


asyncio.run(main(*sys.argv[1:]))
