//! The OpenAPI description, made from the table of ops and the types of their requests and replies.

use std::collections::BTreeMap;

use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::export::ExportOptions;
use super::reply::{FailureReply, ReplyEnding, SuccessReply, http_status};
use super::{OPS, OpSpec, table};
use crate::store::Code;

const INTRODUCTION: &str = "Every op is also an MQTT request: publish its body to `$request/<op>`. \
    A number may also be sent as a string, and a name as a whole number.";

/// The ops that `/v1/kv/keys/{key}` stands for, by method.
const KEY_ROUTES: [(&str, &str); 3] = [
    ("get", "kv/get"),
    ("put", "kv/set"),
    ("delete", "kv/delete"),
];

/// The document that `/v1/openapi.json` serves.
pub fn document() -> Value {
    let mut schemas = Schemas::new();
    let mut paths = Map::new();
    for spec in OPS {
        paths.insert(
            format!("/v1/{}", spec.name),
            json!({"post": schemas.op(spec)}),
        );
    }
    let key_routes = KEY_ROUTES.map(|(method, op)| (method, schemas.key_route(method, op)));
    paths.insert("/v1/kv/keys/{key}".into(), Value::from_iter(key_routes));
    paths.insert("/v1/history".into(), json!({"get": schemas.export()}));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Caddis",
            "version": env!("CARGO_PKG_VERSION"),
            "description": INTRODUCTION,
        },
        // A broker may also let anonymous callers in.
        "security": [{"password": []}, {"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas.replies.take_definitions(true),
            "securitySchemes": {
                "password": {"type": "http", "scheme": "basic"},
                "token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"},
            },
        },
    })
}

/// The schema of an op's request as a step of a transaction, which names its op and cannot wait.
pub(super) fn step(spec: &OpSpec, generator: &mut SchemaGenerator) -> Value {
    let mut step = request(spec, generator);
    fields_of(&mut step).retain(|name, _| !name.starts_with("wait"));
    step["properties"]["op"] = json!({"type": "string", "const": spec.name});
    let required = step["required"].as_array().into_iter().flatten().cloned();
    step["required"] = required.chain(["op".into()]).collect();
    step
}

pub(super) fn success(spec: &OpSpec, generator: &mut SchemaGenerator) -> Value {
    let parts = [
        SchemaGenerator::subschema_for::<SuccessReply>,
        spec.reply_schema,
        SchemaGenerator::subschema_for::<ReplyEnding>,
    ];
    json!({"allOf": parts.map(|schema| schema(generator))})
}

fn request(spec: &OpSpec, generator: &mut SchemaGenerator) -> Value {
    let mut request = (spec.request_schema)(generator).to_value();
    request["additionalProperties"] = false.into();
    request
}

fn fields_of(object: &mut Value) -> &mut Map<String, Value> {
    let object = object
        .as_object_mut()
        .expect("a struct's schema is an object");
    let fields = object.entry("properties").or_insert(json!({}));
    fields.as_object_mut().expect("so are its properties")
}

/// The fields of an object as parameters in a URL. `key` is in the path, and the rest in the query.
fn parameters(mut object: Value) -> Value {
    let fields = std::mem::take(fields_of(&mut object));
    let required = object["required"].as_array().cloned().unwrap_or_default();
    let parameters = fields.into_iter().map(|(name, mut schema)| {
        // A URL has no way to say null.
        if let Some(types) = schema["type"].as_array_mut() {
            schema["type"] = types.swap_remove(0);
        }
        if let Some(choices) = schema.get_mut("enum").and_then(Value::as_array_mut) {
            choices.retain(|it| !it.is_null());
        }
        if let Some(keywords) = schema.as_object_mut() {
            keywords.retain(|_, value| !value.is_null());
        }
        let place = if name == "key" { "path" } else { "query" };
        let is_required = required.iter().any(|it| *it == name);
        json!({"name": name, "in": place, "required": is_required, "schema": schema})
    });
    parameters.collect()
}

fn json_content(schema: impl Into<Value>) -> Value {
    json!({"application/json": {"schema": schema.into()}})
}

/// A type may be read and written differently, so each direction has its own generator.
struct Schemas {
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

impl Schemas {
    fn new() -> Self {
        let settings = SchemaSettings::draft2020_12();
        let inline = |it: &mut SchemaSettings| it.inline_subschemas = true;
        let named = |it: &mut SchemaSettings| it.definitions_path = "/components/schemas".into();
        Self {
            requests: settings.clone().for_deserialize().with(inline).into(),
            replies: settings.for_serialize().with(named).into(),
        }
    }

    fn op(&mut self, spec: &OpSpec) -> Value {
        let mut body = request(spec, &mut self.requests);
        fields_of(&mut body).insert("requestId".into(), json!({"description": "It is echoed."}));
        let mut operation = self.operation(spec, &spec.name.replace('/', "_"), &body);
        operation["requestBody"] = json!({
            "required": body.get("required").is_some(),
            "content": json_content(body),
        });
        operation
    }

    fn key_route(&mut self, method: &str, op: &str) -> Value {
        let spec = table::find(op).expect("the table has the ops on keys");
        let mut fields = request(spec, &mut self.requests);
        let mut operation = self.operation(spec, &format!("{method}_key"), &fields);
        if let Some(value) = fields_of(&mut fields).shift_remove("value") {
            operation["requestBody"] = json!({"required": true, "content": json_content(value)});
        }
        operation["parameters"] = parameters(fields);
        if method == "get" {
            let entry = success(spec, &mut self.replies);
            let content = json_content(json!({"anyOf": [entry, self.failure()]}));
            operation["responses"]["404"] =
                json!({"description": "An absent key", "content": content});
        }
        operation
    }

    fn export(&mut self) -> Value {
        let query = self.requests.subschema_for::<ExportOptions>().to_value();
        let text = json!({"schema": {"type": "string"}});
        json!({
            "operationId": "export",
            "tags": ["history"],
            "summary": query["description"],
            "parameters": parameters(query),
            "responses": self.responses(json!({"text/csv": text, "application/x-ndjson": {}})),
        })
    }

    fn operation(&mut self, spec: &OpSpec, id: &str, request: &Value) -> Value {
        let content = json_content(success(spec, &mut self.replies));
        let mut operation = json!({
            "operationId": id,
            "tags": [spec.name.split('/').next()],
            "summary": request["description"],
            "responses": self.responses(content),
        });
        if spec.is_for_admins {
            operation["description"] = "It is for admins.".into();
        }
        operation
    }

    fn responses(&mut self, success: Value) -> Value {
        let mut responses =
            BTreeMap::from([(200, json!({"description": "ok", "content": success}))]);
        for code in Code::ALL {
            let content = json_content(self.failure());
            responses.insert(
                http_status(code),
                json!({"description": code, "content": content}),
            );
        }
        json!(responses)
    }

    fn failure(&mut self) -> Schema {
        self.replies.subschema_for::<FailureReply>()
    }
}
