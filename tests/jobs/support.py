from tests.support.server import eventually, ok

ASYNC = {"Prefer": "respond-async"}


def start(http, body, headers=None):
    path = "/explain/batch" if "rows" in body else "/explain"
    return ok(http.post(path, json=body, headers={**ASYNC, **(headers or {})}), 202)


def finish(http, job, status="succeeded"):
    def ended():
        seen = ok(http.get(f"/jobs/{job['id']}", params={"wait": 30}))
        return seen["status"] not in ("queued", "running") and seen

    job = eventually(ended, seconds=400)
    assert job["status"] == status, job
    return job
