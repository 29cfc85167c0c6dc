"""What a team would write without whyphi: FastAPI around a peer, with no keys and no record."""

import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from fastapi import FastAPI
from pydantic import BaseModel
from sklearn.pipeline import Pipeline

from benchmarks.tree_peers import set_up


class Question(BaseModel):
    row: dict[str, float | str | None]


def create_app():
    warnings.simplefilter("ignore")
    peer, task = pickle.loads(Path(os.environ["PEER_TASK"]).read_bytes())
    explain = set_up(peer, task)
    names = list(task.background)
    app = FastAPI()

    # On the event loop, since that is faster than FastAPI's threads.
    @app.post("/explain")
    async def explain_row(question: Question):
        values = [[question.row[name] for name in names]]
        is_pipeline = isinstance(task.model, Pipeline)
        rows = pd.DataFrame(values, columns=names) if is_pipeline else np.array(values)
        return {"phi": dict(zip(names, explain(rows)[0].tolist(), strict=True))}

    return app
