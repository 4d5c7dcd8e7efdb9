//! Validates the gateway's requests and responses against its OpenAPI document.

use std::sync::LazyLock;

use boon::{Compiler, Schemas};
use serde_json::Value;

use super::http_client::{HttpRequest, HttpResponse};
use crate::support::repository::read_repository_file;

pub static OPENAPI_DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    read_repository_file("crates/r-gateway/openapi.json")
        .parse()
        .unwrap()
});

/// Asserts that the document describes `response`, and that it allows the body of `request` if
/// the gateway accepted that body.
#[track_caller]
pub fn assert_exchange_conforms(request: &HttpRequest, response: &HttpResponse) {
    let status_pointer = format!(
        "{}/responses/{}",
        get_operation_pointer(request),
        response.status
    );
    let Some(definition) = OPENAPI_DOCUMENT.pointer(&status_pointer) else {
        panic!("the OpenAPI document does not describe {response:?}");
    };
    let response_pointer = match definition["$ref"].as_str() {
        Some(reference) => reference.trim_start_matches('#'),
        None => &status_pointer,
    };

    let content_pointer = format!("{response_pointer}/content");
    if OPENAPI_DOCUMENT.pointer(&content_pointer).is_none() {
        assert_eq!(response.body, "");
    } else {
        let media_type = response
            .get_header("content-type")
            .split(';')
            .next()
            .unwrap();
        let body = if media_type.ends_with("json") {
            response.parse_json()
        } else {
            Value::from(response.body.as_str())
        };
        let schema_pointer = format!(
            "{content_pointer}/{}/schema",
            escape_pointer_segment(media_type)
        );
        assert!(matches_schema(&schema_pointer, &body), "{response:?}");
    }

    if response.status < 300 && !request.body.is_empty() {
        assert!(is_request_body_valid(request), "{}", request.body);
    }
}

/// Returns whether the JSON body of `request` matches its operation's schema.
pub fn is_request_body_valid(request: &HttpRequest) -> bool {
    let schema_pointer =
        get_operation_pointer(request) + "/requestBody/content/application~1json/schema";
    matches_schema(&schema_pointer, &request.body.parse().unwrap())
}

/// Returns the JSON pointer of the operation that handles `request`.
fn get_operation_pointer(request: &HttpRequest) -> String {
    let (method, path) = request.method_and_target.split_once(' ').unwrap();
    format!(
        "/paths/{}/{}",
        escape_pointer_segment(path),
        method.to_lowercase()
    )
}

fn escape_pointer_segment(segment: &str) -> String {
    segment.replace('/', "~1")
}

fn matches_schema(schema_pointer: &str, value: &Value) -> bool {
    const DOCUMENT_URI: &str = "urn:test:openapi";
    let mut compiler = Compiler::new();
    compiler
        .add_resource(DOCUMENT_URI, OPENAPI_DOCUMENT.clone())
        .unwrap();

    let mut schemas = Schemas::new();
    let schema = compiler
        .compile(&format!("{DOCUMENT_URI}#{schema_pointer}"), &mut schemas)
        .unwrap();
    schemas.validate(value, schema).is_ok()
}
