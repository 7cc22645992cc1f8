//! The one list of routes, from which both the router and the OpenAPI document are made.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::get;
use axum::{Json, Router, middleware};

use crate::error::ApiError;
use crate::guard::{self, RequestGuard};
use crate::route::ApiRoute;
use crate::service::Service;
use crate::{anthropic, embeddings, openai, openapi, page, replica, responses, status, tokens};

const DOCUMENT: &str = "/openapi.json";

pub(crate) fn router(service: Arc<Service>, guard: RequestGuard) -> Router {
    let groups = [
        openai::routes,
        responses::routes,
        anthropic::routes,
        embeddings::routes,
        tokens::routes,
        status::routes,
        replica::routes,
    ];
    let routes: Vec<ApiRoute> = groups.into_iter().flat_map(|group| group()).collect();
    let document = Json(openapi::document(&routes));
    let mut router = Router::new();
    for route in routes {
        router = router.route(route.path, route.handler);
    }
    let router = router
        .route(DOCUMENT, get(async move || document))
        .route(page::PATH, get(async || page::response()))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(service);
    Router::new()
        .fallback_service(router)
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .layer(middleware::from_fn(anthropic::shape_errors))
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {method} {}. {DOCUMENT} lists them, such as /v1/chat/completions",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}. The `Allow` header lists what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
