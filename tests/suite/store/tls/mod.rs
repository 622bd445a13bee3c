//! TLS and authentication to a database server, compared with `psql` and `mysql`.

mod fixture;

use std::io::{Read, Write};
use std::net::TcpListener;

use fixture::{Outcome::*, TOOLS, TlsServer};

use crate::support::*;

register_tests! {
    SERVER_DATABASES => [
        rejects_server_without_tls if TOOLS,
        runs_jobs_over_verified_connection if TOOLS,
    ],
    POSTGRES => [
        matches_psql_on_tls_parameters if TOOLS,
        matches_psql_on_certificate_chains if TOOLS,
        matches_psql_on_authentication_parameters if TOOLS,
        verifies_each_listener_connection if TOOLS,
    ],
    MYSQL => [
        matches_mysql_on_tls_parameters if TOOLS,
        supports_authentication_plugins_over_verified_tls if TOOLS,
    ],
    SQLITE => [rejects_incomplete_scram_exchange],
}

const UNTRUSTED: &str = "not among the trusted roots";
const NO_ROOT: &str = "no root certificate";
const WRONG_HOST: &str = "does not match the host";

fn matches_psql_on_tls_parameters(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    server.assert_outcomes(&[
        ("sslmode=verify-full sslrootcert=root.pem", Accepted),
        ("sslmode=verify-full sslrootcert=bundle.pem", Accepted),
        ("sslmode=verify-full sslrootcert=other.pem", Rejected(UNTRUSTED)),
        ("sslmode=verify-full sslrootcert=root.pem host=localhost", Rejected(WRONG_HOST)),
        (
            "sslmode=verify-full sslrootcert=root.pem host=db.test hostaddr=127.0.0.1",
            Rejected(WRONG_HOST),
        ),
        ("sslmode=verify-ca sslrootcert=root.pem host=localhost", Accepted),
        ("sslmode=verify-ca sslrootcert=root.key", Rejected("holds no root certificate")),
        ("sslmode=require", Accepted),
        ("ssl=true", Accepted),
        ("sslmode=require sslrootcert=other.pem", Rejected(UNTRUSTED)),
        ("sslmode=require sslrootcert=missing.pem", RejectedOnlyByShiftboss("missing.pem")),
        ("sslrootcert=other.pem", Accepted),
        ("sslrootcert=system", Rejected(UNTRUSTED)),
        ("PGSSLROOTCERT=system", Rejected(UNTRUSTED)),
        ("PGSSLMODE=verify-full PGSSLROOTCERT=root.pem", Accepted),
        ("PGSSLMODE=verify-full PGSSLROOTCERT=other.pem", Rejected(UNTRUSTED)),
        ("PGSSLMODE=verify_full", Rejected("PGSSLMODE is \"verify_full\"")),
        ("PGSSLMODE=verify_full sslmode=require", Accepted),
        ("sslmode=REQUIRE", Rejected("sslmode is \"REQUIRE\"")),
        ("PGCHANNELBINDING=required", Rejected("PGCHANNELBINDING")),
        ("PGGSSENCMODE=require", Rejected("PGGSSENCMODE")),
        ("PGSERVICE=missing", Rejected("\"missing\"")),
        ("sslmode=require ssl_min_protocol_version=TLSv1.4", Rejected("TLSv1.4")),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2 sslrootcert=root.pem", Accepted),
        ("sslmode=require sslrootcert=root.pem sslcrl=empty.crl", Accepted),
        ("sslmode=require sslrootcert=root.pem sslcrl=revoking.crl", Rejected("is revoked")),
        ("sslmode=require sslrootcert=root.pem PGSSLCRL=revoking-v2.crl", Rejected("is revoked")),
        ("sslmode=require sslrootcert=root.pem sslcrl=expired.crl", Rejected("unexpired CRL")),
        ("sslmode=require sslrootcert=root.pem sslcrl=other.crl", Rejected("unexpired CRL")),
        ("sslmode=require sslrootcert=root.pem sslcrl=forged.crl", Rejected("unexpired CRL")),
        (
            "sslmode=require sslrootcert=root.pem sslcrl=missing.crl",
            RejectedOnlyByShiftboss("missing.crl"),
        ),
        ("target_session_attrs=primary", Accepted),
        ("target_session_attrs=standby", Rejected("not a standby")),
        ("PGTARGETSESSIONATTRS=read-only", Rejected("writable")),
        (
            "target_session_attrs=read-write PGOPTIONS=--default_transaction_read_only=on",
            Rejected("read-only"),
        ),
        ("target_session_attrs=readwrite", Rejected("\"readwrite\"")),
    ]);
    let is_direct_supported = server.admin.query_integer("SHOW server_version_num") >= 170_000;
    let expected = if is_direct_supported { Accepted } else { Rejected("TLS handshake") };
    server.assert_outcome("sslmode=require sslnegotiation=direct", expected);

    server.install_certificate("public-server");
    server.assert_outcomes(&[
        ("sslrootcert=system", Accepted),
        ("sslrootcert=system host=localhost", Rejected(WRONG_HOST)),
        ("sslrootcert=system sslmode=require", Rejected("needs sslmode=verify-full")),
        ("sslmode=verify-ca sslrootcert=root.pem", Rejected(UNTRUSTED)),
        ("sslmode=verify-full sslrootcert=root.pem", Rejected(UNTRUSTED)),
        ("sslmode=verify-full", Rejected(NO_ROOT)),
    ]);

    env.write_file(".postgresql/root.crt", env.read_file("root.pem"));
    server.assert_outcome("sslmode=require", Rejected(UNTRUSTED));
    server.install_certificate("server");
    server.assert_outcome("sslmode=verify-full", Accepted);
    env.write_file(".postgresql/root.crl", env.read_file("revoking.crl"));
    server.assert_outcome("sslmode=require", Rejected("is revoked"));
    env.write_file(
        ".pg_service.conf",
        "[app]\nsslmode=verify-ca\nsslrootcert=other.pem\nsslcrl=other.crl",
    );
    server.assert_outcome("PGSERVICE=app", Rejected(UNTRUSTED));

    env.write_config("env_file = 'app.env'");
    env.write_file("app.env", "PGSSLMODE=verify-ca\nPGSSLROOTCERT=other.pem\n");
    env.assert_command_fails(1, "status", UNTRUSTED);
}

fn matches_psql_on_certificate_chains(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    for (certificate, root, expected) in [
        ("self-signed", "self-signed", Accepted),
        ("self-signed", "root", Rejected("is self-signed")),
        ("v1", "root", Accepted),
        ("v1", "v1", Rejected(UNTRUSTED)),
        ("under-v1-root", "v1-root", Accepted),
        ("chained", "root", Accepted),
        ("chained", "intermediate", Rejected(UNTRUSTED)),
        ("too-deep", "root", Rejected("pathlen")),
        ("under-leaf", "root", Rejected("is not a CA")),
        ("under-v1-leaf", "root", Rejected("is not a CA")),
        ("forged", "root", Rejected("no valid signature")),
        ("same-name", "root", Rejected("is self-signed")),
        ("client-only", "root", Rejected("serverAuth")),
        ("signing-only", "root", Rejected("keyUsage")),
        ("critical", "root", Rejected("1.2.3.4")),
        ("other-name", "root", Rejected(WRONG_HOST)),
        ("expired", "root", Rejected("expired at")),
        ("under-expired-root", "expired-root", Rejected("expired at")),
        ("permitted", "constrained", Accepted),
        ("excluded", "constrained", Rejected("NameConstraintViolation")),
        ("excluded-v1", "constrained", Rejected("name constraints")),
    ] {
        server.install_certificate(certificate);
        let settings = format!("host=localhost sslmode=verify-full sslrootcert={root}.pem");
        server.assert_outcome(&format!("{settings} PGAPPNAME={certificate}"), expected);
    }
    server.install_certificate("address-name");
    server.assert_outcome("sslmode=verify-full sslrootcert=root.pem", Accepted);
    server.install_certificate("v1");
    set_client_rules(&mut server, "hostssl all all 127.0.0.1/32 trust");
    server.assert_outcomes(&[
        ("", Accepted),
        ("sslmode=allow", Accepted),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2", Accepted),
        ("sslmode=disable", Rejected("pg_hba.conf")),
        ("sslrootcert=other.pem", Rejected(UNTRUSTED)),
    ]);
}

fn set_client_rules(server: &mut TlsServer, rules: &str) {
    std::fs::write(server.server.directory.path().join("data/pg_hba.conf"), rules).unwrap();
    server.reload_configuration();
}

fn create_postgres_users(server: &mut TlsServer) {
    server.admin.run_sql(
        "SET password_encryption = 'scram-sha-256';
         CREATE USER scram_user SUPERUSER PASSWORD 'sécret+1'; CREATE USER clear_user SUPERUSER PASSWORD 'secret';
         CREATE USER cert_user SUPERUSER; CREATE USER plaintext_user SUPERUSER;
         SET password_encryption = 'md5'; CREATE USER md5_user SUPERUSER PASSWORD 'secret'",
    );
    let rules = "local all all trust
        host all test 127.0.0.1/32 trust
        host all scram_user 127.0.0.1/32 scram-sha-256
        host all md5_user 127.0.0.1/32 md5
        host all clear_user 127.0.0.1/32 password
        hostssl all cert_user 127.0.0.1/32 cert
        hostnossl all plaintext_user 127.0.0.1/32 trust";
    set_client_rules(server, rules);
}

fn matches_psql_on_authentication_parameters(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    create_postgres_users(&mut server);
    let scram = "user=scram_user password=s%C3%A9cret+1";
    let socket = format!("host={}", server.server.directory.path().display());
    let server_user =
        env.run_command(env.build_shell_command(&format!("stat -c %U {}", &socket[5..]))).stdout;
    server.assert_outcomes(&[
        ("require_auth=none", Accepted),
        ("require_auth=scram-sha-256", Rejected("require_auth")),
        ("PGREQUIREAUTH=!none", Rejected("require_auth")),
        ("require_auth=scram", Rejected("require_auth is \"scram\"")),
        ("channel_binding=require", Rejected("channel_binding")),
        (scram, Accepted),
        (&format!("{scram} require_auth=md5,scram-sha-256"), Accepted),
        (&format!("{scram} require_auth=scram-sha-256 sslmode=disable"), Accepted),
        (&format!("{scram} require_auth=none"), Rejected("require_auth")),
        (&format!("{scram} sslmode=require channel_binding=require"), Accepted),
        (&format!("{scram} sslmode=require channel_binding=disable"), Accepted),
        (&format!("{scram} sslmode=disable channel_binding=require"), Rejected("channel_binding")),
        ("user=scram_user password=wrong sslmode=require", Rejected("authentication failed")),
        ("user=scram_user sslmode=require", Rejected("requires a password")),
        ("user=md5_user PGPASSWORD=secret require_auth=md5", Accepted),
        ("user=md5_user password=secret require_auth=!md5", Rejected("\"md5\"")),
        ("user=clear_user password=secret sslmode=require", Accepted),
        ("user=clear_user password=secret require_auth=!password", Rejected("\"password\"")),
        ("user=clear_user password=secret PGCHANNELBINDING=require", Rejected("channel_binding")),
        ("user=cert_user sslcert=client.pem sslkey=client.key", Accepted),
        ("user=cert_user sslmode=require", Rejected("certificate")),
        (
            "user=cert_user sslcert=client.pem sslkey=client.key sslcertmode=disable",
            Rejected("certificate"),
        ),
        ("user=plaintext_user", Accepted),
        ("user=plaintext_user sslmode=require", Rejected("pg_hba.conf")),
        (&format!("{socket} sslmode=verify-full"), Accepted),
        (&format!("{socket} requirepeer={server_user}"), Accepted),
        (&format!("{socket} requirepeer=someone_else"), Rejected("requirepeer")),
    ]);
    for certificate in ["sha384", "v1"] {
        server.install_certificate(certificate);
        server.assert_outcome(&format!("{scram} channel_binding=require"), Accepted);
    }
}

/// The mock starts SCRAM, and then reports success without sending the server signature.
fn rejects_incomplete_scram_exchange(env: &TestEnvironment) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let mock = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let responses: [&[u8]; 2] =
            [b"R\0\0\0\x17\0\0\0\x0aSCRAM-SHA-256\0\0", b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I"];
        for response in responses {
            assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
            stream.write_all(response).unwrap();
        }
        stream.read(&mut [0; 1024]).unwrap_or(0)
    });
    let url = format!("postgres://u:p@{address}/db?sslmode=disable&require_auth=scram-sha-256");
    env.assert_command_fails(1, &format!("status --database '{url}'"), "unexpected message");
    assert_eq!(mock.join().unwrap(), 0, "a query was sent");
}

fn verifies_each_listener_connection(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    create_postgres_users(&mut server);
    server.install_certificate("v1");
    let url = format!(
        "postgres://scram_user:sécret+1@127.0.0.1:{},localhost:{}/{}?sslmode=verify-full&sslrootcert=root.pem&channel_binding=require",
        find_free_port(),
        server.server.port,
        server.database
    );
    let mut supervisor = env.start_supervisor(&format!("--database '{url}'"));
    let listeners = "FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE ssl AND
        query LIKE 'SELECT setval(%NOT BETWEEN%'";
    let find_listener =
        |server: &mut TlsServer| server.admin.run_sql(&format!("SELECT pid {listeners}")).pop();
    let first_pid = wait_for_value("the listener", || find_listener(&mut server));

    server.install_certificate("self-signed");
    server.admin.run_sql(&format!("SELECT pg_terminate_backend({first_pid})"));
    wait_until("the listener to end", || find_listener(&mut server).is_none());
    assert_holds_for(Duration::from_secs(3), "no listener is connected", || {
        find_listener(&mut server).is_none()
    });
    server.install_certificate("v1");
    wait_for_value("a new listener", || find_listener(&mut server));
    assert_contains(
        &env.run_cli(&format!("doctor --database '{url}'")).stdout.to_lowercase(),
        "wake-up",
    );
    supervisor.stop_gracefully();
}

fn matches_mysql_on_tls_parameters(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    server.assert_outcomes(&[
        ("ssl-mode=VERIFY_IDENTITY ssl-ca=root.pem", Accepted),
        ("ssl-mode=VERIFY_IDENTITY ssl-ca=other.pem", Rejected(UNTRUSTED)),
        ("ssl-mode=VERIFY_IDENTITY ssl-ca=root.pem host=localhost", Rejected(WRONG_HOST)),
        ("ssl-mode=VERIFY_CA ssl-ca=bundle.pem host=localhost", Accepted),
        ("ssl-ca=other.pem", Rejected(UNTRUSTED)),
        ("ssl-ca=missing.pem", Rejected("missing.pem")),
        ("ssl-mode=REQUIRED", Accepted),
        ("ssl-mode=REQUIRED ssl-ca=other.pem", RejectedOnlyByShiftboss(UNTRUSTED)),
        ("ssl-mode=VERIFY_ALL", Rejected("\"verify_all\"")),
        ("ssl-ca=root.pem ssl-crl=empty.crl", Accepted),
        ("ssl-ca=root.pem ssl-crl=revoking.crl", Rejected("is revoked")),
        ("ssl-ca=root.pem tls-version=TLSv1.2", Accepted),
        ("tls-version=TLSv1.1", Rejected("TLSv1.2")),
    ]);
    server.install_certificate("public-server");
    server.assert_outcomes(&[
        ("ssl-mode=VERIFY_CA ssl-ca=root.pem", Rejected(UNTRUSTED)),
        ("ssl-mode=VERIFY_IDENTITY ssl-ca=root.pem", Rejected(UNTRUSTED)),
        ("ssl-mode=VERIFY_IDENTITY", Rejected(NO_ROOT)),
    ]);
    let mut command = env
        .build_cli_command(&format!("status --database {}?sslca=system", env.get_database_url()));
    command.env("SSL_CERT_FILE", env.get_path("public.pem"));
    assert_eq!(env.run_command(command).code, 0);
    env.assert_command_fails(
        1,
        &format!("status --database {}?sslca=system", env.get_database_url()),
        UNTRUSTED,
    );

    server.install_certificate("v1");
    server.assert_outcomes(&[
        ("", Accepted),
        ("ssl-mode=REQUIRED", Accepted),
        ("ssl-mode=VERIFY_IDENTITY ssl-ca=root.pem host=localhost", Accepted),
        ("ssl-mode=VERIFY_IDENTITY ssl-ca=root.pem", Rejected(WRONG_HOST)),
    ]);
    server.install_certificate("address-name");
    server.assert_outcome("ssl-mode=VERIFY_IDENTITY ssl-ca=root.pem", Rejected(WRONG_HOST));
}

fn supports_authentication_plugins_over_verified_tls(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    let plugins: &[_] = match DatabaseServer::is_mariadb() {
        true => &["BY"],
        false => &["WITH caching_sha2_password BY", "WITH sha256_password BY"],
    };
    for (index, plugin) in plugins.iter().enumerate() {
        let account = format!("user{index}@'127.0.0.1'");
        server.admin.run_sql(&format!(
            "CREATE USER {account} IDENTIFIED {plugin} 'secret' REQUIRE X509; GRANT ALL ON *.* TO {account}"
        ));
        let format_command = |password: &str, query: &str| {
            let url = env.get_database_url().replace("root@", &format!("user{index}:{password}@"));
            format!("status --database '{url}?sslca=root.pem{query}'")
        };
        let identity = "&sslcert=client.pem&sslkey=client.key";
        env.assert_command_fails(1, &format_command("wrong", identity), "Access denied");
        // The second connection uses the server's cached password hash.
        for _ in 0..2 {
            env.run_successfully(&format_command("secret", identity));
        }
        env.assert_command_fails(1, &format_command("secret", ""), "Access denied");
    }
}

fn rejects_server_without_tls(env: &TestEnvironment) {
    let (flags, queries): (&[_], &[_]) = match env.db {
        Db::Mysql if DatabaseServer::is_mariadb() => {
            (&["--skip-ssl"], &["sslmode=required", "sslca=system"])
        }
        Db::Mysql => (&["--tls-version="], &["sslmode=required", "sslca=system"]),
        _ => (&[], &["sslmode=require", "ssl=true", "sslrootcert=system", "requiressl=1"]),
    };
    let _server = env.start_dedicated_server(flags);
    for query in queries {
        let command = format!("migrate --database '{}?{query}'", env.get_database_url());
        env.assert_command_fails(1, &command, "does not offer TLS");
    }
}

fn runs_jobs_over_verified_connection(env: &TestEnvironment) {
    let mut server = TlsServer::start_with_migrated_store(env);
    let (query, count_plaintext) = match env.db {
        Db::Mysql => {
            server.admin.run_sql("SET GLOBAL require_secure_transport = ON");
            ("sslmode=verify_identity&sslca=root.pem", "SELECT 1 - @@require_secure_transport")
        }
        _ => (
            "sslmode=verify-full&sslrootcert=root.pem",
            "SELECT count(*) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
             WHERE application_name = 'verified' AND NOT ssl",
        ),
    };
    let flag = format!("--database '{}?{query}&application_name=verified'", env.get_database_url());
    // The nested command has another working directory, and must still find the CA.
    env.write_config("[handlers]\nrelay.command = 'cd / && shiftboss dispatch copy --payload -'\ncopy.command = 'cat > copy.json'");
    let payload = json!("ü".repeat(1 << 20));
    env.dispatch_job(&format!("relay {flag}"), payload.clone());
    let mut supervisor = env.start_cli(&format!("work {flag}"));
    env.wait_for_job_count("completed", 2);
    let expected = payload.to_string();
    assert!(env.read_file("copy.json").trim() == expected);
    assert_eq!(server.admin.query_integer(count_plaintext), 0);
    supervisor.stop_gracefully();

    let log_length = server.server.read_log().len();
    env.run_successfully(&format!("status {flag}"));
    assert_holds_for(Duration::from_millis(300), "the server logs no aborted connection", || {
        server.server.read_log().len() == log_length
    });
}
