//! A route: its handler, and what the OpenAPI document says of it.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{MethodRouter, delete, get, post};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::service::Service;

#[derive(Clone)]
pub(crate) struct ApiRoute {
    pub path: &'static str,
    /// As OpenAPI spells it.
    pub method: &'static str,
    pub summary: &'static str,
    /// The types that each read some of its body's fields.
    pub fields: Vec<fn(&mut SchemaGenerator) -> Schema>,
    pub answer: ReplyShape,
    pub handler: MethodRouter<Arc<Service>>,
}

/// A JSON answer is described by the fields that it always has, and their types.
#[derive(Clone, Copy)]
pub(crate) enum ReplyShape {
    Json(&'static [(&'static str, &'static str)]),
    /// With the stream's media type.
    JsonOrStream(&'static [(&'static str, &'static str)], &'static str),
    Text(&'static str),
}

impl ApiRoute {
    pub fn get<T: 'static>(
        path: &'static str,
        summary: &'static str,
        handler: impl Handler<T, Arc<Service>>,
        answer: ReplyShape,
    ) -> Self {
        Self { path, method: "get", summary, fields: Vec::new(), answer, handler: get(handler) }
    }

    pub fn post<T: 'static>(
        path: &'static str,
        summary: &'static str,
        handler: impl Handler<T, Arc<Service>>,
        answer: ReplyShape,
    ) -> Self {
        Self { path, method: "post", summary, fields: Vec::new(), answer, handler: post(handler) }
    }

    pub fn delete<T: 'static>(
        path: &'static str,
        summary: &'static str,
        handler: impl Handler<T, Arc<Service>>,
        answer: ReplyShape,
    ) -> Self {
        Self { path, method: "delete", summary, fields: Vec::new(), answer, handler: delete(handler) }
    }

    pub fn reading<F: JsonSchema>(mut self) -> Self {
        self.fields.push(SchemaGenerator::subschema_for::<F>);
        self
    }
}
