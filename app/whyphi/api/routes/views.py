from whyphi.api.guard import new_router

router = new_router("Views")
