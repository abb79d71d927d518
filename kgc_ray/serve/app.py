"""The FastAPI application, which is independent of Ray."""

from asyncio import to_thread
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import kgc_ray
from kgc_ray.errors import KgcError, QueryError
from kgc_ray.serve.auth import AuthMiddleware
from kgc_ray.serve.metrics import MetricsMiddleware
from kgc_ray.serve.review_ledger import ReviewConflictError
from kgc_ray.serve.review_routes import build_audit_router, build_suggestion_router
from kgc_ray.serve.review_schemas import ConflictResponse
from kgc_ray.serve.routes import build_ranking_router, build_search_router
from kgc_ray.serve.schemas import MAX_BODY_BYTES, ErrorResponse, HealthResponse
from kgc_ray.serve.service import Service
from kgc_ray.serve.uploads import UploadMiddleware
from kgc_ray.settings import format_validation_error

_EXPLORER_DIRECTORY = Path(__file__).parent / "explorer"
_MAX_DETAIL_LENGTH = 4_000  # characters in an error response's `detail`
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"model": ErrorResponse, "description": "The body is not JSON, or the Host header is not allowed."},
    401: {"model": ErrorResponse, "description": "The token is missing or invalid."},
    403: {"model": ErrorResponse, "description": "The request is cross-origin."},
    408: {"model": ErrorResponse, "description": "The body did not arrive in time."},
    413: {"description": f"The body exceeds {MAX_BODY_BYTES:,} bytes."},
    422: {"model": ErrorResponse, "description": "A field is invalid. `detail` names it."},
    503: {"model": ErrorResponse, "description": "The queue is full, or a dependency of the server is unavailable."},
}


def build_app(service: Service, token: str | None) -> FastAPI:
    """Return the application that serves `service`. With a `token`, every route with graph data requires it."""
    # FastAPI's documentation pages are disabled because they load scripts from other hosts.
    app = FastAPI(title="kgc-ray", version=kgc_ray.__version__, docs_url=None, redoc_url=None)
    # The middleware that is added last runs first.
    app.add_middleware(UploadMiddleware, max_uploads=service.settings.max_uploads)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(AuthMiddleware, token=token, allowed_hosts=service.settings.allowed_hosts)
    app.add_middleware(MetricsMiddleware, metrics=service.metrics)
    for error_class in (KgcError, OSError, RequestValidationError):
        app.add_exception_handler(error_class, _render_error)
    # This only declares the token in the OpenAPI schema. AuthMiddleware checks it.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    for build_router in (build_ranking_router, build_search_router, build_suggestion_router, build_audit_router):
        app.include_router(build_router(service), dependencies=security, responses=_ERROR_RESPONSES)

    @app.get("/healthz")
    async def check_health() -> HealthResponse:
        """Succeeds once the replica has loaded and warmed up its model."""
        return HealthResponse(status="ready")

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=security)
    async def get_metrics() -> Response:
        """The Prometheus metrics of all replicas."""
        # Not on the thread pool of the synchronous routes, which may be saturated.
        return Response(await to_thread(service.metrics.render_all_replicas), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/", include_in_schema=False)
    async def get_explorer() -> FileResponse:
        return FileResponse(_EXPLORER_DIRECTORY / "index.html")

    app.mount("/explorer", StaticFiles(directory=_EXPLORER_DIRECTORY))
    return app


async def _render_error(request: Request, error: Exception) -> JSONResponse:
    # FastAPI's default response echoes the input, which may be very large or not serializable as JSON.
    detail = format_validation_error(error) if isinstance(error, RequestValidationError) else str(error)
    content = {"detail": detail[:_MAX_DETAIL_LENGTH].encode(errors="replace").decode()}
    if isinstance(error, ReviewConflictError):
        return JSONResponse(ConflictResponse(**content, decision=error.stored_decision).model_dump(), 409)
    if isinstance(error, QueryError | RequestValidationError):
        return JSONResponse(content, 422)
    return JSONResponse(content, 503, {"Retry-After": "1"})
