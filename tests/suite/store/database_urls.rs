//! The `DATABASE_URL` formats of other drivers, and server settings that a session must not
//! inherit.

use crate::support::*;

register_tests! {
    SERVER_DATABASES => [
        accepts_url_formats_of_other_drivers,
        connects_through_unix_socket_urls,
        selects_first_writable_host,
        preserves_payload_with_any_url_charset,
    ],
    POSTGRES => [creates_store_in_url_schema, rejects_unsupported_postgres_version],
    MYSQL => [rejects_statement_binlog_format, overrides_server_session_defaults],
    SQLITE => [resolves_sqlite_urls_to_application_file],
}

/// Runs Shiftboss with `url` as its only database setting, and returns its standard output.
#[track_caller]
fn run_with_url(env: &TestEnvironment, url: &str, arguments: &str) -> String {
    let mut command = env.build_cli_command(arguments);
    command.env_remove("SHIFTBOSS_DATABASE").env("DATABASE_URL", url);
    let output = env.run_command(command);
    assert_eq!(output.code, 0, "{url}: {}", output.stderr);
    output.stdout
}

/// Returns the port and the name of the test's database.
fn split_url(env: &TestEnvironment) -> (&str, &str) {
    env.get_database_url().rsplit_once(':').unwrap().1.split_once('/').unwrap()
}

/// Enqueues a parent job through each of `urls`. Its handler enqueues a child through
/// `SHIFTBOSS_DATABASE`.
#[track_caller]
fn assert_same_store(env: &TestEnvironment, urls: &[impl AsRef<str>]) {
    env.write_config(
        "[handlers]\nparent.command = 'cd / && shiftboss dispatch child'\nchild.command = ['true']",
    );
    for (url, expected_count) in urls.iter().zip((2..).step_by(2)) {
        run_with_url(env, url.as_ref(), "dispatch parent");
        run_with_url(env, url.as_ref(), "flush");
        assert_eq!(env.count_jobs("completed"), expected_count, "{}", url.as_ref());
    }
}

fn accepts_url_formats_of_other_drivers(env: &TestEnvironment) {
    let (port, name) = split_url(env);
    let address = format!("127.0.0.1:{port}/{name}");
    let urls = match env.db {
        Db::Mysql => vec![
            format!("mysql+pymysql://root@{address}?charset=utf8mb4"),
            format!("mysql2://root@{address}?reconnect=true&pool=5"),
            format!("jdbc:mysql://{address}?user=root&useSSL=false&serverTimezone=UTC"),
            format!("mysql:host=127.0.0.1;port={port};dbname={name}"),
        ],
        _ => vec![
            format!("postgresql+psycopg://test@{address}"),
            format!("postgis://test@{address}?pool=5"),
            format!("postgresql://test@{address}?schema=public&connection_limit=1&pgbouncer=true"),
            format!("jdbc:postgresql://{address}?user=test"),
            format!("host=127.0.0.1 port={port} user=test dbname='{name}'"),
        ],
    };
    assert_same_store(env, &urls);
}

fn resolves_sqlite_urls_to_application_file(env: &TestEnvironment) {
    let path = env.get_database_url();
    let urls = [
        "sqlite:///shiftboss.db",
        &format!("sqlite:///{path}"),
        &format!("sqlite://{path}"),
        "sqlite3:shiftboss.db",
        "file:./shiftboss.db",
    ];
    assert_same_store(env, &urls);
    env.write_file("prisma/dev.db", "");
    assert_contains(&run_with_url(env, "file:./dev.db", "migrate"), "prisma/dev.db");
}

fn connects_through_unix_socket_urls(env: &TestEnvironment) {
    let flags: &[_] = if env.db == Db::Mysql { &[] } else { &["--unix_socket_directories=."] };
    let server = env.start_dedicated_server(flags);
    let (directory, (port, name)) = (server.directory.path().join("data"), split_url(env));
    let directory = directory.to_str().unwrap();
    let urls = match env.db {
        Db::Mysql => [
            format!("mysql+pymysql://root@/{name}?unix_socket={directory}/socket"),
            format!("mysql://root@localhost:{port}/{name}?socket={directory}/socket"),
        ],
        _ => [
            format!("postgresql://test@/{name}?host={directory}&port={port}"),
            format!("postgresql://test@{}:{port}/{name}", directory.replace('/', "%2F")),
        ],
    };
    assert_same_store(env, &urls);
}

fn selects_first_writable_host(env: &TestEnvironment) {
    let replica = DatabaseServer::new(env.db).into_started();
    let (port, name) = split_url(env);
    let mut sql = SqlConnection::try_connect(env.db, &replica.create_database()).unwrap();
    sql.run_sql(&format!("CREATE DATABASE {name}"));
    sql.run_sql(&match env.db {
        Db::Mysql => "SET GLOBAL read_only = ON".into(),
        _ => format!("ALTER DATABASE {name} SET default_transaction_read_only = on"),
    });
    let format_url = |ports: &[&dyn ToString]| {
        let hosts =
            Vec::from_iter(ports.iter().map(|port| format!("127.0.0.1:{}", port.to_string())));
        env.get_database_url().replace(&format!("127.0.0.1:{port}"), &hosts.join(","))
    };
    // A bound socket with no listener refuses connections, and reserves the port against other
    // tests.
    let closed_socket = tokio::net::TcpSocket::new_v4().unwrap();
    closed_socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed_port = closed_socket.local_addr().unwrap().port();
    assert_same_store(env, &[format_url(&[&closed_port, &replica.port, &port])]);

    let command = format!("status --database {}", format_url(&[&closed_port, &replica.port]));
    env.assert_command_fails(1, &command, &format!("{}: the server is read-only", replica.port));
    assert_contains(&env.read_file("stderr.txt"), &format!("{closed_port}: Connection refused"));
}

fn preserves_payload_with_any_url_charset(env: &TestEnvironment) {
    let queries: &[_] = match env.db {
        Db::Mysql => {
            &["charset=utf8", "charset=latin1&collation=latin1_swedish_ci&timezone=Nowhere/Unknown"]
        }
        _ => &[
            "client_encoding=LATIN1",
            "options=-c%20client_encoding%3DLATIN1+-c+TimeZone%3DAsia/Tokyo",
        ],
    };
    env.write_config("[handlers]\ncopy.command = 'cat'");
    for query in queries {
        let url = format!("{}?{query}", env.get_database_url());
        let id = run_with_url(env, &url, r#"dispatch copy --payload '"Zoë 😀"'"#);
        run_with_url(env, &url, "flush");
        let job = env.get_job(id.trim().parse().unwrap());
        assert_eq!(job["payload"], "Zoë 😀", "{query}");
        assert_contains(&job["attempts"].to_string(), "Zoë 😀");
    }
}

fn creates_store_in_url_schema(env: &TestEnvironment) {
    env.write_config(
        "[handlers]\nparent.command = 'shiftboss dispatch child'\nchild.command = ['true']",
    );
    let url = format!("{}?schema=My-App", env.get_database_url());
    run_with_url(env, &url, "dispatch parent");
    run_with_url(env, &url, "flush");
    run_with_url(env, &format!("{}?currentSchema=jdbc", env.get_database_url()), "migrate");
    run_with_url(env, &url, "migrate --schema explicit");
    let schemas = "SELECT schemaname FROM pg_tables WHERE tablename = 'shiftboss_jobs' ORDER BY 1";
    assert_eq!(env.connect_sql().run_sql(schemas), ["My-App", "explicit", "jdbc"]);
    assert_eq!(
        env.connect_sql().query_integer(r#"SELECT count(*) FROM "My-App".shiftboss_attempts"#),
        2
    );
}

fn rejects_unsupported_postgres_version(env: &TestEnvironment) {
    // A function that precedes the built-in one on the search path reports the old version.
    env.connect_sql().run_sql(&format!(
        "CREATE FUNCTION current_setting(name text) RETURNS text LANGUAGE sql AS $$
             SELECT CASE name WHEN 'server_version_num' THEN '120022' WHEN 'server_version' THEN '12.22'
                    ELSE pg_catalog.current_setting(name) END $$;
         ALTER DATABASE {} SET search_path = public, pg_catalog",
        split_url(env).1
    ));
    env.assert_command_fails(1, "migrate", "its version is 12.22; use PostgreSQL 13 or later");
}

fn rejects_statement_binlog_format(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&["--log-bin=binlog", "--binlog-format=STATEMENT"]);
    env.assert_command_fails(
        1,
        "migrate",
        "its binlog_format is STATEMENT; set that to ROW or MIXED",
    );
    assert!(env.connect_sql().run_sql("SHOW TABLES").is_empty());
    env.connect_sql().run_sql("SET GLOBAL binlog_format = MIXED");
    assert_same_store(env, &[env.get_database_url()]);
}

fn overrides_server_session_defaults(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&["--character-set-server=latin1"]);
    env.connect_sql().run_sql(
        "SET GLOBAL sql_select_limit = 1, GLOBAL sql_safe_updates = 1, GLOBAL max_join_size = 1,
             GLOBAL sql_auto_is_null = 1, GLOBAL foreign_key_checks = 0",
    );
    env.dispatch_jobs(5, "echo", json!("Zoë 😀"));
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.run_json("list --status completed").as_array().unwrap().len(), 5);
    assert_eq!(env.get_job(5)["payload"], "Zoë 😀");
}
