//! Runs the examples from packages that are built and installed in an empty directory.

use std::io::{Read, Write};

use crate::support::*;

register_tests! {
    SQLITE => [
        runs_readme_quick_start,
        runs_python_examples_from_wheel if Prerequisite::from_package("Django and hatchling", "target/python/bin/python -c 'import django, hatchling'"),
        runs_node_example_from_npm_tarball if NODE,
        publishes_or_compensates_in_workflow_example if PYTHON,
        runs_php_example if Prerequisite::from_package("PHP with PDO", "php --ri pdo_sqlite"),
    ],
}

/// Runs the shell script `lines` with `$ROOT` set to the repository, and asserts that it succeeds.
#[track_caller]
fn run_script(env: &TestEnvironment, lines: &str) -> String {
    let mut command = env.build_shell_command(&format!("set -e\n{lines}"));
    command.env("ROOT", get_repository_root()).env("HOME", env.get_directory());
    let output = env.run_command(command);
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
    output.stdout
}

fn runs_readme_quick_start(env: &TestEnvironment) {
    let readme = std::fs::read_to_string(get_repository_root().join("README.md")).unwrap();
    let mut lines = Vec::from_iter(readme.lines().filter(|line| line.starts_with("shiftboss ")));
    let work_command = lines.pop().unwrap();
    run_script(env, &format!("rm shiftboss.toml\n{}", lines.join("\n")));
    let _supervisor = env.spawn_process(env.build_shell_command(&format!("exec {work_command}")));
    assert_contains(&env.wait_for_status(1, "completed").to_string(), "Hello");
}

fn runs_python_examples_from_wheel(env: &TestEnvironment) {
    run_script(
        env,
        r#"tools=$ROOT/target/python/bin/python
           (cd "$ROOT/worker/python" && "$tools" -m hatchling build -t wheel -d "$TEST_DIRECTORY")
           "$tools" -m pip install --quiet --no-index --target installed shiftboss-*.whl
           test -e installed/shiftboss/py.typed
           cp "$ROOT"/examples/python/*.py "$ROOT/examples/django/app.py" ."#,
    );
    env.write_script(
        "python",
        &format!(
            "PYTHONPATH=installed exec '{}/target/python/bin/python' \"$@\"",
            get_repository_root().display()
        ),
    );
    run_script(
        env,
        "seq 100000 > numbers; shiftboss migrate; ./python enqueue.py numbers
         shiftboss flush -- ./python compress.py; gunzip < numbers.gz | cmp - numbers",
    );

    let sign_up = "import app, django.test as t
for _ in 1, 2: print(t.Client(SERVER_NAME='localhost').post('/signup', {'email': 'a@example.com'}).status_code)";
    env.write_file("sign_up.py", sign_up);
    assert_eq!(run_script(env, "./python app.py migrate -v0; ./python sign_up.py"), "200\n409\n");
    env.run_successfully("flush -- ./python app.py worker");
    assert_eq!(env.count_jobs("completed"), 2, "the rejected sign-up must enqueue no job");
    assert_contains(env.get_job(2)["attempts"][0]["output"].as_str().unwrap(), "To: a@example.com");
}

fn runs_node_example_from_npm_tarball(env: &TestEnvironment) {
    run_script(
        env,
        r#"npm pack --silent --offline --ignore-scripts "$ROOT/worker/node"
           echo {} > package.json; npm install --silent --offline ./shiftboss-*.tgz
           test -e node_modules/shiftboss/dist/index.d.ts
           cp "$ROOT/examples/node/worker.mjs" ."#,
    );
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let id = env.dispatch_job(
        "check_link",
        json!({ "url": format!("http://{}/", server.local_addr().unwrap()) }),
    );
    std::thread::spawn(move || {
        let mut client = server.accept().unwrap().0;
        assert!(client.read(&mut [0; 4096]).unwrap() > 0);
        client
            .write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\n\r\n")
            .unwrap();
    });
    env.run_successfully("flush -- node worker.mjs");
    assert_eq!(env.get_job(id)["result"]["type"], "text/html");
}

fn runs_php_example(env: &TestEnvironment) {
    env.write_file("text", "One word, two words. One!");
    let log = run_script(
        env,
        r#"app=$ROOT/examples/php/app.php; shiftboss migrate; php "$app" index text nowhere
           shiftboss flush -- php "$app" work 2>&1 || test $? = 3"#,
    );
    assert_contains(&log, "nowhere was not indexed: cannot read nowhere");
    assert_eq!(env.connect_sql().run_sql("SELECT count FROM words WHERE word = 'one'"), ["2"]);
}

fn publishes_or_compensates_in_workflow_example(env: &TestEnvironment) {
    run_script(
        env,
        r#"cp -r "$ROOT"/examples/workflow/. .; export PYTHONPATH=$ROOT/worker/python/src
           sed -n 's/^shiftboss /&/p' steps.py | sh -e
           gunzip < public/steps.py.gz | cmp - steps.py
           shiftboss workflow start release --payload '{"files":["steps.py"]}'; shiftboss flush
           test -e staging-2/steps.py.gz
           shiftboss workflow reject 2; shiftboss flush; test ! -e staging-2"#,
    );
    assert_eq!(env.run_successfully("workflow artifact 1 manifest"), "steps.py\nshiftboss.toml");
}
