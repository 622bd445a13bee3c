use std::{fs, os::unix::fs::PermissionsExt};

use super::{mysql::SslMode as MysqlMode, postgres::SslMode as PostgresMode, *};
use crate::store::network::{Host, RootSource};

fn parse_with_variables(text: &str, variables: &[(&str, &str)]) -> Result<Database, String> {
    let defaults = [("HOME", "/nonexistent")];
    let get_variable = |name: &str| {
        variables
            .iter()
            .chain(&defaults)
            .find(|variable| variable.0 == name)
            .map(|variable| variable.1.to_owned())
    };
    Database::parse_with_environment(text, Path::new("/srv"), &get_variable)
        .map_err(|error| error.0)
}

fn format_database(text: &str) -> String {
    parse_with_variables(text, &[]).map_or_else(|error| error, |database| database.to_string())
}

#[track_caller]
fn parse_postgres(text: &str, variables: &[(&str, &str)]) -> Arc<PostgresOptions> {
    let Database::Postgres { options, .. } = parse_with_variables(text, variables).unwrap() else {
        panic!("{text}")
    };
    options
}

#[test]
fn never_displays_password() {
    for text in [
        "postgres://u:s3cret@h/db",
        "postgres://u@h/db?password=s3cret",
        "postgres://u:s3cret/x@h/db",
        "postgres://u:12/s3cret@h/db",
        "postgres://u:12#s3cret@h/db",
        "postgres://u:12?s3cret@h/db",
        "postgres://u:s3cret?x=y@h/db",
        "postgres://u:s3cret@h:port/db",
        "postgres://h/db?sslmode=require;password=s3cret",
        "postgres://h/db?sslkey=-----BEGIN%20PRIVATE%20KEY-----s3cret",
        "postgres:/u:s3cret@h/db",
        "redis://u:s3cret@h",
        "sqlite://u:s3cret@/a.db",
        "mysql://u:s3cret@h/db",
        "mysql://h/db?ssl={\"key\":\"s3cret\"}",
        "mariadb://u:12/s3cret@h/db",
        "jdbc:mysql://h/db?user=u&password=s3cret",
        "u:s3cret@tcp(h:3306)/db",
        "host=h password=s3cret",
        "host=h password=a s3cret",
        "host=h password='s3cret",
        "host=h;password=s3cret",
        "Server=h;Database=db;Pwd=s3cret",
        " postgres://u:s3cret@h/db",
    ] {
        assert!(!format_database(text).contains("s3cret"), "{text}");
    }
}

#[test]
fn parses_server_urls_of_other_drivers() {
    for (text, expected) in [
        ("postgresql+psycopg://u:p%40@h/db", "postgres://u@h:5432/db"),
        ("POSTGRES://u:p@ss@h:6/my%20db\n", "postgres://u@h:6/my db"),
        ("postgis://u@[::1]:6/db", "postgres://u@[::1]:6/db"),
        ("postgres://u@/db?host=/run/pg", "postgres://u@/run/pg:5432/db"),
        ("postgres://u@localhost:6/db?host=/cloudsql/a:b:c", "postgres://u@/cloudsql/a:b:c:6/db"),
        ("postgres://u@%2Frun%2Fpg/db", "postgres://u@/run/pg:5432/db"),
        ("postgres://u@a:1,b,[::1]:3/db", "postgres://u@a:1,b:5432,[::1]:3/db"),
        ("postgres://u@/db?host=a:1&host=b:2", "postgres://u@a:1,b:2/db"),
        ("postgres://u@/db?host=a,b&port=7", "postgres://u@a:7,b:7/db"),
        ("postgres://u@h", "postgres://u@h:5432/u"),
        (
            "postgres://u@h/db?pgbouncer=true&connection_limit=1&pool=5&supa=x",
            "postgres://u@h:5432/db",
        ),
        ("jdbc:postgresql://h/db?user=u&ApplicationName=a", "postgres://u@h:5432/db"),
        ("host=h port = 6 user=u dbname='my \\'db'", "postgres://u@h:6/my 'db"),
        ("sslmode=disable hostaddr=10.0.0.1 user=u", "postgres://u@10.0.0.1:5432/u"),
        ("pgsql:host=h;port=6;dbname=db;user=u", "postgres://u@h:6/db"),
        ("mysql+pymysql://u@h/db?charset=utf8&sql_mode=x", "mysql://u@h:3306/db"),
        ("mysql2://u@h/db?reconnect=true&encoding=utf8", "mysql://u@h:3306/db"),
        ("trilogy://u@h:6/db", "mysql://u@h:6/db"),
        ("mariadb://u@h/db?ssl-mode=required", "mysql://u@h:3306/db"),
        ("mysql://u@tcp(h:6)/db?parseTime=true", "mysql://u@h:6/db"),
        ("mysql://u@/db?unix_socket=/run/my.sock", "mysql://u@/run/my.sock:3306/db"),
        (
            "jdbc:mysql://a,b/db?user=u&useSSL=false&allowPublicKeyRetrieval=true",
            "mysql://u@a:3306,b:3306/db",
        ),
        ("mysql:host=h;dbname=db;charset=utf8", "mysql://root@h:3306/db"),
    ] {
        assert_eq!(format_database(text), expected, "{text}");
    }
}

#[test]
fn resolves_sqlite_urls_to_paths() {
    for (text, expected) in [
        ("./data/jobs.db", "/srv/data/jobs.db"),
        ("/a:b/jobs.db", "/a:b/jobs.db"),
        ("env=prod/jobs.db", "/srv/env=prod/jobs.db"),
        ("sqlite:///jobs.db", "/srv/jobs.db"),
        ("sqlite+aiosqlite:///./jobs.db", "/srv/jobs.db"),
        ("sqlite:////var/jobs.db", "/var/jobs.db"),
        ("sqlite:///etc/jobs.db", "/etc/jobs.db"),
        ("sqlite:///file:jobs.db?uri=true", "/srv/jobs.db"),
        ("sqlite://data/jobs.db?mode=rwc", "/srv/data/jobs.db"),
        ("sqlite3:db/dev.sqlite3", "/srv/db/dev.sqlite3"),
        ("sqlite3:///jobs.db", "/jobs.db"),
        ("jdbc:sqlite:/var/jobs.db", "/var/jobs.db"),
        ("file:./dev.db?connection_limit=1", "/srv/dev.db"),
        ("file:///var/my%20jobs.db", "/var/my jobs.db"),
        ("file://localhost/var/jobs.db", "/var/jobs.db"),
    ] {
        assert_eq!(format_database(text), expected, "{text}");
    }
}

#[test]
fn rejects_invalid_input_with_its_cause() {
    for (text, expected) in [
        ("", "empty"),
        (":memory:", "memory"),
        ("sqlite://", "memory"),
        ("sqlite::memory:", "memory"),
        ("sqlite:///:memory:", "memory"),
        ("file:a.db?mode=memory", "memory"),
        ("file:a.db?mode=ro", "\"mode\""),
        ("file://server/a.db", "cannot name a host"),
        ("redis://h", "\"redis\""),
        ("prisma+postgres://h/?api_key=k", "\"prisma+postgres\""),
        ("root@tcp(h)/db", "neither"),
        ("Data Source=app.db", "neither"),
        ("Host=h;Database=db", "neither"),
        ("mysql://h", "names no database"),
        ("postgres://h/db?host=a,b&port=1,2,3", "differ in length"),
        ("postgres://h/db?schema=a?sslmode=require", "second ?"),
        ("postgres://h/db?schema=a%22b", "schema"),
        ("postgres://h/db?sslmod=verify-full", "\"sslmod\""),
        ("postgres://h/db?slmode=verify-full", "misspelling of sslmode"),
        ("postgres://h/db?chanel_bindng=require", "misspelling of channel_binding"),
        ("postgres://h/db?target_session_attr=primary", "misspelling of target_session_attrs"),
        ("postgres://h/db?require_auht=md5", "\"require_auht\""),
        ("postgres://h/db?sslmode=", "sslmode is \"\""),
        ("postgres://h/db?require_auth=md5,!none", "require_auth is"),
        ("postgres://h/db?sslcertmode=require", "sslcertmode is"),
        ("postgres://h/db?sslidentity=a.p12", "\"sslidentity\""),
        ("postgres://h/db?sslcrl=a.crl", "no root certificate"),
        ("postgres://h/db?sslnegotiation=direct", "needs sslmode=require"),
        ("postgres://h/db?ssl_max_protocol_version=TLSv1.1", "neither TLSv1.2"),
        ("jdbc:postgresql://h/db?ssl=true", "no root certificate"),
        ("mysql://h/db?ssl-cipher=AES", "sslca"),
        ("mysql://h/db?read_default_file=my.cnf", "\"read_default_file\""),
        ("mysql://h/db?trustCertificateKeyStoreUrl=x", "not supported"),
        ("mysql://h/db?allowPublicKeyRetrieval=false", "needs ssl-mode=required"),
        ("mysql://h/db?sslca=system&sslmode=verify_ca", "needs sslmode=verify_identity"),
    ] {
        let error = parse_with_variables(text, &[]).err().unwrap_or_default();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn maps_tls_parameters_of_other_drivers_strictly() {
    let (named, system) = (RootSource::from_path("/srv/ca.pem".into()), RootSource::System);
    for (query, mode, roots) in [
        ("ssl=true", PostgresMode::Require, None),
        ("ssl=true&sslmode=disable", PostgresMode::Require, None),
        ("ssl=false", PostgresMode::Disable, None),
        ("ssl=verify-ca&sslrootcert=ca.pem", PostgresMode::VerifyCa, Some(&named)),
        ("sslmode=no-verify", PostgresMode::Require, None),
        ("sslaccept=strict", PostgresMode::VerifyFull, Some(&system)),
        ("sslaccept=strict&sslcert=ca.pem", PostgresMode::VerifyFull, Some(&named)),
    ] {
        let options = parse_postgres(&format!("postgres://h/db?{query}"), &[]);
        assert_eq!((options.ssl_mode, options.tls.roots.as_ref()), (mode, roots), "{query}");
    }
    for (query, mode, roots) in [
        ("useSSL=true", MysqlMode::Required, None),
        ("ssl_disabled=True", MysqlMode::Disabled, None),
        ("sslMode=VERIFY_CA&ssl_ca=ca.pem", MysqlMode::VerifyCa, Some(&named)),
        ("ssl_ca=ca.pem&ssl_verify_identity=true", MysqlMode::VerifyIdentity, Some(&named)),
        ("ssl={\"rejectUnauthorized\":true}", MysqlMode::VerifyIdentity, Some(&system)),
        ("sslaccept=strict", MysqlMode::VerifyIdentity, Some(&system)),
        ("tls=true", MysqlMode::VerifyIdentity, Some(&system)),
        ("tls=skip-verify", MysqlMode::Required, None),
    ] {
        let database = parse_with_variables(&format!("mysql://h/db?{query}"), &[]).unwrap();
        let Database::Mysql { options, .. } = database else { panic!("{query}") };
        assert_eq!((options.ssl_mode, options.tls.roots.as_ref()), (mode, roots), "{query}");
    }
}

#[test]
fn makes_relative_paths_absolute() {
    for (text, expected) in [
        (
            "postgres://h/db?sslrootcert=a%20b&x=y&sslkey=k",
            "postgres://h/db?sslrootcert=/srv/a%20b&x=y&sslkey=/srv/k",
        ),
        ("postgres://h/db?sslrootcert=system", "postgres://h/db?sslrootcert=system"),
        ("host=h sslrootcert='a b' port=1", "host=h sslrootcert='/srv/a b' port=1"),
        ("mysql2://h/db?ssl-ca=ca.pem", "mysql2://h/db?ssl-ca=/srv/ca.pem"),
    ] {
        assert_eq!(parse_with_variables(text, &[]).unwrap().to_connection_string(), expected);
    }
}

#[test]
fn prefers_schema_setting_to_url_schema() {
    for (query, setting, expected) in [
        ("schema=My-App", None, "My-App"),
        ("schema=My-App", Some("My-App"), "My-App"),
        ("schema=app", Some("jobs"), "jobs"),
        ("currentSchema=App,public", None, "app"),
        ("search_path=%22$user%22,%22App%22", None, "App"),
    ] {
        let database = parse_with_variables(&format!("postgres://h/db?{query}"), &[]).unwrap();
        let location = Location::new(database, setting.map(String::from), None).unwrap();
        assert_eq!(location.schema(), Some(expected));
    }
}

#[test]
fn reads_service_file_and_password_file() {
    let home = std::env::temp_dir().join(format!("shiftboss-home-{:x}", fastrand::u64(..)));
    fs::create_dir(&home).unwrap();
    let services =
        "[other]\nport=1\n[app]\n# comment\nhost=h\nuser=u\nsslmode=require\n[last]\nport=2";
    fs::write(home.join(".pg_service.conf"), services).unwrap();
    fs::write(home.join(".pgpass"), "x:*:*:*:wrong\nh:5432:*:u:a\\:b\n*:*:*:*:last").unwrap();
    let variables =
        [("HOME", home.to_str().unwrap()), ("PGSSLMODE", "disable"), ("PGDATABASE", "db")];
    let options = parse_postgres("service=app", &variables);
    let host = Host { name: "h".into(), address: None, port: 5432 };
    let passwords = [0o600, 0o644].map(|mode| {
        fs::set_permissions(home.join(".pgpass"), fs::Permissions::from_mode(mode)).unwrap();
        options.find_password(&host)
    });
    let missing_service = parse_with_variables("service=missing", &variables).err().unwrap();
    fs::remove_dir_all(&home).unwrap();
    assert_eq!((options.hosts.to_string(), &*options.database), ("h:5432".into(), "db"));
    assert_eq!((options.ssl_mode, passwords), (PostgresMode::Require, [Some("a:b".into()), None]));
    assert!(missing_service.contains("\"missing\" is not defined"));
}
