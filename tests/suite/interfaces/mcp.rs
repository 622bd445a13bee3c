//! The MCP server's raw messages. `http_api` tests the server with the official Python client.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc;

use crate::support::*;

/// Parsing this payload into floats or a sorted map would change every member.
const PAYLOAD: &str = r#"{"z":123456789012345678901234567890,"y":9007199254740993,"x":0.12345678901234567890123,"w":1e400,"v":1.50}"#;

register_tests! {
    SQLITE => [
        emits_object_schema_for_every_property,
        preserves_numbers_with_direct_database,
        preserves_numbers_through_api_server,
        keeps_arguments_after_byte_order_mark,
    ],
}

struct Client {
    server: Child,
    output_lines: mpsc::Receiver<String>,
}

impl Client {
    fn start_session(env: &TestEnvironment, flags: &str) -> Self {
        let mut command = env.build_cli_command(&format!("mcp start --allow-write {flags}"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut server = command.spawn().unwrap();
        let (sender, output_lines) = mpsc::channel();
        let lines = BufReader::new(server.stdout.take().unwrap()).lines();
        std::thread::spawn(move || {
            lines.map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut client = Self { server, output_lines };
        let params = json!({
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": { "name": "test", "version": "1" },
        });
        client.send_request("initialize", &params.to_string());
        client.write_text("{\"jsonrpc\":\"2.0\",\"method\":\"notifications/initialized\"}\n");
        client
    }

    fn write_text(&mut self, text: &str) {
        self.server.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn send_request(&mut self, method: &str, params: &str) -> Value {
        let request =
            format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}"#);
        self.write_text(&(request + "\n"));
        let line = self.output_lines.recv_timeout(Duration::from_secs(60)).unwrap();
        let mut response: Value = line.parse().unwrap();
        assert_eq!(response["error"], Value::Null);
        response["result"].take()
    }

    /// Replaces `PAYLOAD` in `arguments`, and returns the reply's text.
    #[track_caller]
    fn call_tool(&mut self, name: &str, arguments: &str) -> String {
        let arguments = arguments.replace("PAYLOAD", PAYLOAD);
        let params = format!(r#"{{"name":"{name}","arguments":{arguments}}}"#);
        let result = self.send_request("tools/call", &params);
        assert_eq!(result["isError"], false, "{result}");
        result["content"][0]["text"].as_str().unwrap().into()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn assert_object_schema(schema: &Value, path: &str) {
    assert!(schema.is_object(), "the schema of {path} is {schema}");
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        assert_object_schema(property, &format!("{path}.{name}"));
    }
    let variants = ["anyOf", "oneOf", "allOf"].map(|keyword| schema[keyword].as_array());
    for subschema in variants.into_iter().flatten().flatten().chain(schema.get("items")) {
        assert_object_schema(subschema, path);
    }
}

/// The official TypeScript SDK rejects the whole list if one property's schema is a boolean.
fn emits_object_schema_for_every_property(env: &TestEnvironment) {
    let result = Client::start_session(env, "").send_request("tools/list", "{}");
    let tools = result["tools"].as_array().unwrap();
    assert!(tools.iter().any(|tool| tool["name"] == "workflow_replay"));
    for tool in tools {
        let schema = &tool["inputSchema"];
        assert_eq!(schema["type"], "object");
        assert_eq!(schema["additionalProperties"], false);
        assert_object_schema(schema, tool["name"].as_str().unwrap());
    }
}

fn assert_numbers_are_preserved(env: &TestEnvironment, flags: &str) {
    env.define_workflow("w", "", &["wait_for = 'first'", "wait_for = 'second'"]);
    let mut client = Client::start_session(env, flags);
    client.call_tool("dispatch", r#"{"handler":"echo","payload":PAYLOAD}"#);
    client.call_tool("dispatch_many", r#"{"jobs":[{"handler":"echo","payload":PAYLOAD}]}"#);
    for id in [1, 2] {
        assert_contains(&env.run_successfully(&format!("inspect {id} --json")), PAYLOAD);
        assert_contains(&client.call_tool("inspect", &format!(r#"{{"id":{id}}}"#)), PAYLOAD);
    }
    client.call_tool("schedule_add", r#"{"every":60,"job":{"handler":"h","payload":PAYLOAD}}"#);
    assert_contains(&client.call_tool("schedule_list", "{}"), PAYLOAD);

    client.call_tool("workflow_start", r#"{"workflow":"w","payload":{"input":PAYLOAD}}"#);
    client.call_tool("workflow_signal", r#"{"id":1,"signal":"first","data":PAYLOAD}"#);
    let export = client.call_tool("workflow_export", r#"{"id":1}"#);
    client.call_tool("workflow_replay", &format!(r#"{{"export":{export}}}"#));
    for id in [1, 2] {
        let run = client.call_tool("workflow_status", &format!(r#"{{"id":{id}}}"#));
        for key in ["input", "first"] {
            assert_contains(&run, &format!(r#""{key}":{PAYLOAD}"#));
        }
    }
}

fn preserves_numbers_with_direct_database(env: &TestEnvironment) {
    assert_numbers_are_preserved(env, "");
}

fn preserves_numbers_through_api_server(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    assert_numbers_are_preserved(env, &format!("--server {} --token {}", api.url, api.token));
}

fn keeps_arguments_after_byte_order_mark(env: &TestEnvironment) {
    let mut client = Client::start_session(env, "");
    client.write_text("\u{feff}");
    client.call_tool("dispatch", r#"{"handler":"echo","payload":PAYLOAD}"#);
    assert_contains(&env.run_successfully("inspect 1 --json"), PAYLOAD);
}
