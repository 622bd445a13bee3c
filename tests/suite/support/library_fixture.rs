//! The Rust fixture of the library conformance suite: `worker`, `async-worker`, `inline` or
//! `produce URL`. The other languages' fixtures are in `tests/libraries`.

use std::{assert_matches, collections::HashMap, process::ExitCode, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};
use shiftboss_worker::{
    AsyncWorker, Backoff, Connection, Failure, Job, Json, NewJob, Producer, RunName, Settings,
    Span, Timeout, Worker,
};
use sqlx::{Connection as _, MySqlConnection, PgConnection, SqliteConnection};

pub const ARGUMENT: &str = "library-fixture";

#[derive(Deserialize)]
struct ActionPayload {
    r#do: String,
}

#[derive(Deserialize)]
struct WaitPayload {
    ms: u64,
}

#[derive(serde::Serialize)]
#[serde(untagged)]
enum ActionResult {
    Progress(Option<Value>),
    Unencodable(HashMap<(), ()>),
}

fn run_action(job: &Job, action: ActionPayload) -> Result<ActionResult, Failure> {
    match &*action.r#do {
        "raise" => return Err(Failure::new("Scripted", "naïve \u{fffd} 🚀")),
        "permanent" => return Err(Failure::new("PermanentError", "unrecoverable").permanent()),
        "retry" => return Err(Failure::new("Later", "").retry_in(Duration::from_secs(7200))),
        "resume" if job.progress::<Value>()?.is_none() => {
            job.report_progress(&json!({ "done": 7 }))?;
            return Err(Failure::snooze(Duration::from_secs(0)));
        }
        "log" => {
            job.log("logged");
            eprint!(r#"{{"type":"fail"}}"#);
        }
        "follow" => job.dispatch(build_echo_job(
            json!({ "payload": { "from": job.id() }, "priority": 3, "delay": "1h", "max_attempts": 9 }),
        )),
        "unencodable" => return Ok(ActionResult::Unencodable([((), ())].into())),
        "oversized" => {
            job.dispatch(build_echo_job(json!({})));
            return Ok(ActionResult::Progress(Some("x".repeat(Json::MAX_BYTES).into())));
        }
        "retry_never" => return Err(Failure::new("Later", "").retry_in(Duration::MAX)),
        "crash" => std::process::exit(9),
        _ => {}
    }
    job.progress().map(ActionResult::Progress)
}

fn build_echo_job(mut fields: Value) -> NewJob {
    fields["handler"] = "echo".into();
    serde_json::from_str(&fields.to_string()).unwrap()
}

fn mark_job_started(job: &Job) -> u32 {
    std::fs::write(format!("started-{}", job.id()), "").unwrap();
    std::process::id()
}

async fn run_producer<C: Connection + sqlx::Connection>(mut connection: C)
where
    C::Database: sqlx::Database<Connection = C>,
{
    let producer = Producer::default();
    let mut transaction = connection.begin().await.unwrap();
    producer.enqueue(&mut *transaction, NewJob::of("echo", &"rolled back").unwrap()).await.unwrap();
    producer.start_workflow(&mut *transaction, "w", &json!({}), None).await.unwrap();
    transaction.rollback().await.unwrap();

    let mut transaction = connection.begin().await.unwrap();
    let invalid_jobs = [
        NewJob { idempotency_key: Some(String::new()), ..build_echo_job(json!({})) },
        NewJob { timeout: Some(Timeout(Some(Duration::ZERO))), ..build_echo_job(json!({})) },
        NewJob { backoff: Some(Backoff::Steps(Vec::new())), ..build_echo_job(json!({})) },
        NewJob { delay: Some(Span(Duration::MAX)), ..build_echo_job(json!({})) },
    ];
    for job in invalid_jobs {
        let result =
            producer.enqueue_many(&mut *transaction, &[build_echo_job(json!({})), job]).await;
        assert_matches!(result, Err(sqlx::Error::Encode(_)));
    }
    let result = producer.signal_workflow(&mut *transaction, RunName::Id("latest"), "x", &2).await;
    assert_matches!(result, Err(sqlx::Error::Encode(_)));
    let first = build_echo_job(json!({ "payload": { "text": "é🚀 ' %s ? \\", "big": i64::MAX } }));
    let second = build_echo_job(json!({
        "queue": "q", "priority": -3, "at": "2087-01-01T00:00:00Z", "expires_at": "2087-01-02T00:00:00Z",
        "max_attempts": 7, "timeout": "5m", "backoff": [1, "2s"], "idempotency_key": "i",
        "unique_key": "u", "key": "k", "cost": 2,
    }));
    let mut receipts = vec![producer.enqueue(&mut *transaction, first).await.unwrap()];
    let bulk_jobs = (0..1200).map(|index| NewJob::of("echo", &[index]).unwrap());
    receipts.extend(
        producer
            .enqueue_many(&mut *transaction, &[vec![second], bulk_jobs.collect()].concat())
            .await
            .unwrap(),
    );
    let run = producer
        .start_workflow(&mut *transaction, "w", &json!({ "n": 1 }), Some("k"))
        .await
        .unwrap();
    producer.signal_workflow(&mut *transaction, RunName::Id(&run), "x", &2).await.unwrap();
    producer
        .signal_workflow(&mut *transaction, RunName::Key("w", "k"), "y", &json!({ "k": 3 }))
        .await
        .unwrap();
    transaction.commit().await.unwrap();
    receipts.iter().for_each(|receipt| print!("{receipt} "));
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_fixture() -> ExitCode {
    let tuned_settings = r#"{"queue":"tuned","max_attempts":2,"backoff":[0],"on_buried":"echo"}"#;
    let tuned_settings: Settings = serde_json::from_str(tuned_settings).unwrap();
    let fail_job = || Err::<(), _>(Failure::new("Scripted", "tuned"));
    let arguments: Vec<String> = std::env::args().skip(2).collect();
    match (&*arguments[0], arguments.get(1).map_or("", |url| url)) {
        ("worker", _) => {
            let handle_wait = |job: &Job, wait: WaitPayload| {
                let pid = mark_job_started(job);
                std::thread::sleep(Duration::from_millis(wait.ms));
                Ok(pid)
            };
            let worker = Worker::new().handler("echo", |_, payload: Json| Ok(payload));
            return worker
                .handler_with("tuned", tuned_settings, move |_, _: Json| fail_job())
                .handler("act", run_action)
                .handler("keep", |job, state: Json| {
                    job.save_artifact(&job.workflow().unwrap().to_string(), &state)
                })
                .handler("wait", handle_wait)
                .run();
        }
        ("async-worker", _) => {
            let handle_wait = |job: Job, wait: WaitPayload| async move {
                let pid = mark_job_started(&job);
                tokio::time::sleep(Duration::from_millis(wait.ms)).await;
                Ok(pid)
            };
            let worker = AsyncWorker::new().handler("echo", async |_, payload: Json| Ok(payload));
            let worker =
                worker.handler_with("tuned", tuned_settings, move |_, _: Json| async move {
                    fail_job()
                });
            return worker
                .handler("act", async |job, action| run_action(&job, action))
                .handler("panic", |_, _: Json| -> std::future::Ready<Result<(), Failure>> {
                    panic!("before the future")
                })
                .handler("wait", handle_wait)
                .run()
                .await;
        }
        ("inline", _) => {
            let job = Job::for_test(1);
            job.report_progress(&7).unwrap();
            let [.., resumed] = ["log", "follow", "resume"]
                .map(|action| run_action(&job, ActionPayload { r#do: action.into() }).unwrap());
            print!(" {} {} {}", job.logged()[0], job.dispatched()[0].handler, json!(resumed));
        }
        (_, url) if url.starts_with("postgres") => {
            run_producer(PgConnection::connect(url).await.unwrap()).await
        }
        (_, url) if url.starts_with("mysql") => {
            run_producer(MySqlConnection::connect(url).await.unwrap()).await
        }
        (_, path) => run_producer(SqliteConnection::connect(path).await.unwrap()).await,
    }
    ExitCode::SUCCESS
}
