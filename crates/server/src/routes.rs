//! The one list of routes, from which both the router and the OpenAPI document are made.

use std::sync::Arc;

use axum::handler::Handler;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router, middleware};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::error::{self, ApiError};
use crate::guard::{self, Guard};
use crate::service::Service;
use crate::{anthropic, embeddings, openai, openapi, page, replica, responses, status, tokens};

const DOCUMENT: &str = "/openapi.json";

pub(crate) struct Route {
    pub path: &'static str,
    pub summary: &'static str,
    /// The types that each read some of its body's fields. With none, its method is GET.
    pub fields: Vec<fn(&mut SchemaGenerator) -> Schema>,
    pub answer: Answer,
    handler: MethodRouter<Arc<Service>>,
}

/// A JSON answer is described by the fields that it always has, and their types.
#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Json(&'static [(&'static str, &'static str)]),
    JsonOrStream(&'static [(&'static str, &'static str)]),
    Text(&'static str),
}

impl Route {
    pub fn get<T: 'static>(
        path: &'static str,
        summary: &'static str,
        handler: impl Handler<T, Arc<Service>>,
        answer: Answer,
    ) -> Self {
        Self { path, summary, fields: Vec::new(), answer, handler: get(handler) }
    }

    pub fn post<T: 'static>(
        path: &'static str,
        summary: &'static str,
        handler: impl Handler<T, Arc<Service>>,
        answer: Answer,
    ) -> Self {
        Self { path, summary, fields: Vec::new(), answer, handler: post(handler) }
    }

    pub fn reading<F: JsonSchema>(mut self) -> Self {
        self.fields.push(SchemaGenerator::subschema_for::<F>);
        self
    }
}

pub(crate) fn router(service: Arc<Service>, guard: Guard) -> Router {
    let groups = [
        openai::routes,
        responses::routes,
        anthropic::routes,
        embeddings::routes,
        tokens::routes,
        status::routes,
        replica::routes,
    ];
    let routes: Vec<Route> = groups.into_iter().flat_map(|group| group()).collect();
    let document = Json(openapi::document(&routes));
    let routes =
        (routes.into_iter().fold(Router::new(), |router, route| router.route(route.path, route.handler)))
            .route(DOCUMENT, get(async move || document))
            .route(page::PATH, get(async || page::response()))
            .fallback(unknown_route)
            .method_not_allowed_fallback(wrong_method)
            .with_state(service);
    Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .layer(middleware::from_fn(error::shape))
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
