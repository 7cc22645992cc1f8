//! The one list of routes, from which both the router and the OpenAPI document are made.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::get;
use axum::{Router, middleware};

use crate::error::ApiError;
use crate::guard::{self, RequestGuard};
use crate::route::ApiRoute;
use crate::service::Service;
use crate::workers::{self, RouteThreads};
use crate::{
    anthropic, embeddings, llama, ollama, openai, openapi, page, replica, responses, status, tokens,
};

const DOCUMENT: &str = "/openapi.json";
/// A path that other servers have, and the route that answers there.
const ALIASES: [[&str; 2]; 10] = [
    ["/chat/completions", "/v1/chat/completions"],
    ["/completions", "/v1/completions"],
    ["/responses", "/v1/responses"],
    ["/embeddings", "/v1/embeddings"],
    ["/models", "/v1/models"],
    ["/rerank", "/v1/rerank"],
    ["/reranking", "/v1/rerank"],
    ["/v1/reranking", "/v1/rerank"],
    ["/v2/rerank", "/v1/rerank"],
    ["/v1/health", "/health"],
];

pub(crate) fn router(service: Arc<Service>, guard: RequestGuard, workers: &RouteThreads) -> Router {
    let groups = [
        openai::routes,
        responses::routes,
        anthropic::routes,
        ollama::routes,
        llama::routes,
        embeddings::routes,
        tokens::routes,
        status::routes,
        replica::routes,
    ];
    let mut routes: Vec<ApiRoute> = groups.into_iter().flat_map(|group| group()).collect();
    for [path, original] in ALIASES {
        let route = routes.iter().find(|route| route.path == original).expect("an alias names a route");
        routes.push(ApiRoute { path, ..route.clone() });
    }
    let document = Bytes::from(openapi::document(&routes).to_string());
    let mut router = Router::new();
    for route in routes {
        let mut handler = route.handler;
        if !guard::is_open(route.path) {
            handler = handler.route_layer(middleware::from_fn_with_state(workers.handle(), workers::run));
        }
        router = router.route(route.path, handler);
    }
    for (path, handler) in page::routes() {
        router = router
            .route(path, handler.route_layer(middleware::from_fn_with_state(workers.handle(), workers::run)));
    }
    for (path, handler) in page::file_routes() {
        router = router.route(path, handler);
    }
    let router = router
        .route(DOCUMENT, get(async move || ([(header::CONTENT_TYPE, "application/json")], document)))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(service);
    Router::new()
        .fallback_service(router)
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .layer(middleware::from_fn(shape_errors))
        .layer(middleware::from_fn_with_state(workers.commons.clone(), workers::track))
}

/// Gives any error the shape of its route's protocol, wherever it arose. OpenAI's is the usual one.
async fn shape_errors(request: Request, next: Next) -> Response {
    let shape = match request.uri().path() {
        path if path.starts_with(anthropic::PATH) => ApiError::anthropic_body,
        path if path.starts_with(ollama::PREFIX) => ApiError::ollama_body,
        _ => return next.run(request).await,
    };
    let mut response = next.run(request).await;
    if let Some(body) = response.extensions().get().map(shape) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body.to_string().into();
    }
    response
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let listing = || format!("{DOCUMENT} lists them, such as /v1/chat/completions");
    let remedy = ollama::in_place_of(uri.path()).map_or_else(listing, str::to_owned);
    let message = format!("there is no route {method} {}. {remedy}", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}. The `Allow` header lists what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
