//! The OpenAPI document. Requests are described by the types that read them, so the two cannot drift.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::guard::is_open;
use crate::ollama;
use crate::route::{ApiRoute, ReplyShape};

fn object(fields: &[(&str, &str)]) -> Value {
    let properties: Map<_, _> =
        fields.iter().map(|(name, kind)| (name.to_string(), json!({"type": kind}))).collect();
    json!({"schema": {"type": "object", "required": properties.keys().collect::<Vec<_>>(), "properties": properties}})
}

pub(crate) fn document(routes: &[ApiRoute]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let mut paths = Map::new();
    for route in routes {
        let content = match route.answer {
            ReplyShape::Json(fields) => json!({"application/json": object(fields)}),
            ReplyShape::JsonOrStream(fields, stream) => {
                json!({"application/json": object(fields), stream: {}})
            }
            ReplyShape::Text(kind) => json!({kind: {}}),
        };
        let error_type = if route.path.starts_with(ollama::PREFIX) { "string" } else { "object" };
        let failure = json!({"application/json": object(&[("error", error_type)])});
        let mut operation = json!({"summary": route.summary, "responses": {
            "200": {"description": "The answer", "content": content},
            "default": {"description": "An error, which names the cause", "content": failure},
        }});
        if !route.fields.is_empty() {
            let parts: Vec<_> = route.fields.iter().map(|schema| schema(&mut generator)).collect();
            operation["requestBody"] =
                json!({"required": true, "content": {"application/json": {"schema": {"allOf": parts}}}});
        }
        if route.path.ends_with("{*id}") {
            operation["parameters"] =
                json!([{"name": "id", "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
        if is_open(route.path) {
            operation["security"] = json!([]);
        }
        paths.insert(route.path.replace('*', ""), json!({route.method: operation}));
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "hf2q", "version": env!("CARGO_PKG_VERSION")},
        "security": [{}, {"bearer": []}, {"key": []}],
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    })
}
