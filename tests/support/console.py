"""The console as a plain HTTP client sees it, and a model with awkward names."""

import re
import uuid
from functools import cache

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.examples import Example
from tests.support.server import ADMIN_KEY

MARKUP = "<script>alert(1)</script>"
QUOTED = "\"><img src=x onerror=alert(1)>'"
DOLLARS = r"$x^{$\frac$(id)"
FORMULA = "=1+1"


def fresh(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


class Session:
    """A browser without scripts, signed in with a key."""

    def __init__(self, server, key=ADMIN_KEY):
        self.http = server.client(None)
        self.get = self.http.get
        self.entry = self.sign_in(key=key)
        assert self.entry.status_code == 303, self.entry.text
        self.csrf = csrf_of(self.get("/console/compare"))

    def sign_in(self, **fields):
        form = {"csrf": csrf_of(self.get("/console/sign-in")), **fields}
        return self.http.post("/console/sign-in", data=form)

    def post(self, path, **fields):
        return self.http.post(path, data={"csrf": self.csrf, **fields})

    def text(self, path, **query):
        response = self.get(path, params=query or None, follow_redirects=True)
        assert response.status_code == 200, response.text
        return response.text


def session_as(server, role, **more):
    return Session(server, server.new_key(role, **more)["key"])


def follow_link(browser, url):
    """Opens a sign-in link and presses its button."""
    page = browser.get(url)
    form = dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page.text))
    return browser.post(page.url.join("/console/sign-in"), data=form)


def csrf_of(response):
    return re.search(r'name="csrf" value="(\w+)"', response.text)[1]


@cache
def awkward():
    """Its features, categories and classes look like markup, mathematics and formulas."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(size=80) for name in (MARKUP, DOLLARS, FORMULA)})
    table[QUOTED] = rng.choice([MARKUP, QUOTED, DOLLARS], 80)
    encoder = make_column_transformer((OneHotEncoder(), [QUOTED]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression())
    model.fit(table, np.where(table[MARKUP] + table[DOLLARS] > 0, MARKUP, DOLLARS))
    return Example(model, table[:40], table[40:])
