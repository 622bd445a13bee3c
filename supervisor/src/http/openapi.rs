//! Generates the OpenAPI document from the operation table.

use schemars::{Schema, generate::SchemaSettings};
use serde_json::{Value, json};
use shiftboss_shared::model::LogEntry;

use super::{history, response::Problem};
use crate::api::{self, Route, monitoring::EventFilter};

pub(super) fn build_document(base_path: &str) -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut schemas = settings.for_serialize().into_generator();
    let (problem, mut paths) = (schemas.subschema_for::<Problem>(), json!({}));
    let mut add_path = |route: &Route, summary: &str, request: &Schema, content: Value| {
        let mut operation = describe_operation(route, summary, request);
        let problem = json!({ "application/problem+json": { "schema": problem } });
        operation["responses"] = json!({
            if route.creates { "201" } else { "200" }: { "description": "Success", "content": content },
            "default": { "description": "The request was rejected or failed", "content": problem },
        });
        paths[format!("/v1{}", route.path)][route.method.to_lowercase()] = operation;
    };
    let wrap_json = |schema: Schema| json!({ "application/json": { "schema": schema } });
    for entry in api::get_entries() {
        let content = wrap_json((entry.build_reply_schema)(&mut schemas));
        add_path(&entry.route, &entry.get_description(), &entry.request_schema, content);
    }
    let summary = "Show the backlog and the pool sizes that this server has sampled.";
    let content = wrap_json(schemas.subschema_for::<history::History>());
    add_path(&history::ROUTE, summary, &Schema::default(), content);
    let summary = "Stream the log of all hosts. The data of each server-sent event is one entry.";
    let stream = json!({ "text/event-stream": { "schema": schemas.subschema_for::<LogEntry>() } });
    add_path(&EventFilter::ROUTE, summary, &api::build_schema::<EventFilter>(), stream);
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Shiftboss", "version": env!("CARGO_PKG_VERSION") },
        "servers": [{ "url": if base_path.is_empty() { "/" } else { base_path } }],
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}

fn describe_operation(route: &Route, summary: &str, request: &Schema) -> Value {
    let mut body = request.as_value().clone();
    let mut required = body["required"].as_array().cloned().unwrap_or_default();
    let (mut parameters, mut fields) = (Vec::new(), json!({}));
    for (name, schema) in request.as_value()["properties"].as_object().into_iter().flatten() {
        let location = match route.has_path_parameter(name) {
            true => "path",
            false if !route.has_body() => "query",
            false => {
                fields[name] = schema.clone();
                continue;
            }
        };
        let is_required = required.extract_if(.., |field| field == name).count() > 0;
        parameters.push(
            json!({ "name": name, "in": location, "required": is_required, "schema": schema }),
        );
    }
    let scope = if route.checks_queues { "" } else { ", and a token for every queue" };
    let mut operation = json!({
        "operationId": route.name,
        "tags": [route.path.split('/').nth(1)],
        "summary": summary,
        "description": format!("Needs the role {}{scope}.", route.role),
        "parameters": parameters,
    });
    if fields != json!({}) {
        let is_required = !required.is_empty();
        (body["properties"], body["required"]) = (fields, required.into());
        operation["requestBody"] = json!({ "required": is_required, "content": { "application/json": { "schema": body } } });
    }
    operation
}
