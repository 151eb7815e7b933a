"""The routes. Only `/` and `/metrics` are public; the page and `/api` ship together."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from runfold.config.extras import MissingExtraError
from runfold.config.settings import Settings
from runfold.core.names import metric_key, run_name
from runfold.core.stored.text import strict_json
from runfold.history.errors import HistoryError
from runfold.reader.dashboard import prometheus
from runfold.reader.dashboard.guard import Guard
from runfold.reader.dashboard.runs import RunDirectory
from runfold.reader.dashboard.sweeps.listing import RunListing
from runfold.reader.dashboard.sweeps.means import group_curve
from runfold.reader.dashboard.sweeps.table import TableQuery, groups, table
from runfold.reader.dashboard.view import ChartQuery, RunView
from runfold.reader.sources.opening import open_source

_STATIC = Path(__file__).with_name("static")
_TICK_S = 0.1
_TICKS_FOR_CHOSEN, _TICKS_FOR_ALL = 10, 30
_AXES = (":iteration", ":time", ":elapsed")

_Run = Annotated[str, AfterValidator(run_name)]
_Key = Annotated[str, AfterValidator(metric_key)]


class _RunRequest(BaseModel):
    """The query of a request about one run."""

    run: _Run


class _AttemptRequest(_RunRequest):
    """The query of a request about a run as it stands, or about one of its attempts."""

    attempt: Annotated[int, Field(ge=0)] | None = None


class _ChartsRequest(_AttemptRequest):
    """The query of `/api/charts`."""

    keys: Annotated[list[_Key], Field(max_length=64)]
    x: Annotated[str, AfterValidator(lambda x: x if x in _AXES else metric_key(x))] = ChartQuery.x
    low: float = ChartQuery.low
    high: float = ChartQuery.high
    points: Annotated[int, Field(ge=8, le=10**9)] = ChartQuery.points
    bands: bool = ChartQuery.bands
    smoothing: Annotated[float, Field(ge=0, lt=1)] = ChartQuery.smoothing
    log: bool = ChartQuery.log

    def of_runs(self, count: int) -> ChartQuery:
        return ChartQuery(**self.model_dump(exclude={"run", "attempt"}), together=count)


class _RunsRequest(_AttemptRequest):
    """The query of a request in which `run` is repeated."""

    runs: list[_Run]


class _FigureRequest(_RunRequest):
    """The query of `/api/figure`."""

    key: _Key
    at: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    known: str = ""  # The stamp of an earlier answer.


class _WorkersRequest(_RunRequest):
    """The query of `/api/workers`."""

    key: _Key | None = None
    until: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    start: Annotated[int, Field(ge=0, lt=2**63)] = 0


class _SystemRequest(_RunRequest):
    """The query of `/api/system`."""

    host: str = ""  # Part of a name.


_Query = TypeVar("_Query", bound=_RunRequest)


class Dashboard:
    """The ASGI `app`, with what its routes share. Setting `stopping` ends its event streams."""

    def __init__(self, settings: Settings, token: str | None = None) -> None:
        self.stopping = threading.Event()
        self._source = source = open_source(settings)
        self._is_live = not settings.files_address  # Files trail a run.
        self._runs = RunDirectory(source, settings)
        self._listing = RunListing(open_source(settings))
        of_plotly = StaticFiles(directory=str(files("plotly") / "package_data"))
        routes = [
            Route("/", lambda _: FileResponse(_STATIC / "index.html")),
            Route("/plotly.min.js", of_plotly),  # Unlike a FileResponse, it answers 304.
            Mount("/static", StaticFiles(directory=_STATIC)),
            Route("/api/events", self._events),
            Route("/api/keys", self._keys),
            Route("/api/charts", self._charts),
            Route("/api/each/keys", self._keys_of_each),
            Route("/api/each/charts", self._charts_of_each),
            Route("/api/runs", self._table),
            Route("/api/groups", self._groups),
            Route("/api/mean", self._mean),
            Route("/api/figure", self._figure),
            Route("/api/workers", self._workers),
            Route("/api/system", self._system),
            Route("/metrics", self._metrics),
        ]
        handlers: dict[Any, Any] = {
            **dict.fromkeys(source.faults, lambda _, e: PlainTextResponse(source.explain(e), 503)),
            MissingExtraError: lambda _, error: PlainTextResponse(str(error), 501),
        }
        self.app = Guard(Starlette(routes=routes, exception_handlers=handlers), token)

    def close(self) -> None:
        self._runs.close()
        self._listing.close()

    def _events(self, request: Request) -> Response:
        events = self._overviews(request.query_params.getlist("run"))
        headers = {"X-Accel-Buffering": "no"}  # Or nginx would hold the events back.
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    async def _overviews(self, chosen: list[str]) -> AsyncIterator[str]:
        """On a clock, not on notices: a worker that falls silent causes none."""
        while not self.stopping.is_set():
            try:
                overview = await run_in_threadpool(self._runs.overview, chosen)
            except self._source.faults as error:
                overview = {"fault": self._source.explain(error)}
            yield f"data: {strict_json({**overview, 'is_live': self._is_live})}\n\n"
            for _ in range(_TICKS_FOR_CHOSEN if chosen else _TICKS_FOR_ALL):
                if not self.stopping.is_set():
                    await asyncio.sleep(_TICK_S)

    def _keys(self, request: Request) -> Response:
        query = _parse(_AttemptRequest, request)
        with self._attempt(query.run, query.attempt) as view:
            return _json(view.keys())

    def _charts(self, request: Request) -> Response:
        query = _parse(_ChartsRequest, request)
        with self._attempt(query.run, query.attempt) as view:
            return _json(view.charts(query.of_runs(1)))

    def _keys_of_each(self, request: Request) -> Response:
        return self._of_each(_parse(_RunsRequest, request), RunView.keys)

    def _charts_of_each(self, request: Request) -> Response:
        given = _parse(_RunsRequest, request)
        query = _parse(_ChartsRequest, request).of_runs(len(given.runs))
        return self._of_each(given, lambda view: view.charts(query))

    def _of_each(self, query: _RunsRequest, answer: Callable[[RunView], object]) -> Response:
        """A request costs more than a run's answer does. One run's fault must hide no other run."""
        answers = []
        for run in query.runs:
            try:
                with self._attempt(run, query.attempt) as view:
                    answers.append(answer(view))
            except HTTPException as error:
                answers.append({"fault": error.detail})
            except (HistoryError, ValueError) as error:
                answers.append({"fault": str(error)})
        return _json(answers)

    def _table(self, request: Request) -> Response:
        given = request.query_params
        query = TableQuery(
            where=given.get("where", ""),
            columns=given.getlist("col"),
            by=given.getlist("by"),
            sort=given.get("sort", ""),
            descending=given.get("desc") == "true",
            metric=given.get("metric", "") if given.get("effects") == "true" else None,
        )
        return _json(table(self._listing.rows(query.needs_extremes), query))

    def _groups(self, request: Request) -> Response:
        runs = _parse(_RunsRequest, request).runs
        return _json(groups(self._listing.rows_of(runs), request.query_params.getlist("by")))

    def _mean(self, request: Request) -> Response:
        runs, read = _parse(_RunsRequest, request).runs, []
        query = _parse(_ChartsRequest, request).of_runs(len(runs))
        for run in runs:
            with self._runs.view(run) as view:
                read.append(view.values(query))
        curves = [
            group_curve([(x, values[at]) for _, x, values in read], query)
            for at in range(len(query.keys))
        ]
        return _json({"progress": min(progress for progress, *_ in read), "curves": curves})

    @contextmanager
    def _attempt(self, run: str, attempt: int | None) -> Iterator[RunView]:
        try:
            with self._runs.view(run, attempt) as view:
                yield view
        except LookupError as error:
            if attempt is None:
                raise
            raise HTTPException(404, str(error)) from None

    def _figure(self, request: Request) -> Response:
        query = _parse(_FigureRequest, request)
        with self._runs.view(query.run) as view:
            return _json(view.figure(query.key, query.at, query.known))

    def _workers(self, request: Request) -> Response:
        query = _parse(_WorkersRequest, request)
        with self._runs.view(query.run, aside=True) as view:  # Findings may need a scan of the run.
            return _json(view.workers(query.key, query.until, query.start))

    def _system(self, request: Request) -> Response:
        query = _parse(_SystemRequest, request)
        with self._runs.view(query.run) as view:
            return _json(view.system(query.host))

    def _metrics(self, request: Request) -> Response:
        latest = self._runs.latest(request.query_params.getlist("run"))
        return Response(prometheus.exposition(latest), media_type=prometheus.MEDIA_TYPE)


def _parse(model: type[_Query], request: Request) -> _Query:
    lists = {f"{name}s": request.query_params.getlist(name) for name in ("run", "key")}
    try:
        return model.model_validate({**request.query_params, **lists})
    except ValidationError as error:
        problem = error.errors()[0]
        why = problem["msg"].removeprefix("Value error, ")
        raise HTTPException(400, f"{problem['loc'][0]}: {why}") from None


def _json(value: object) -> Response:
    return Response(strict_json(value), media_type="application/json")
