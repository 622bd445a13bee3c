//! A pool whose workers have unread input, or whose responses are not read.

use shiftboss_shared::model::{ClaimNumber, JobError, JobTransition, Json, Timestamp};
use shiftboss_shared::protocol::{Ready, Seq, VERSION};

use super::*;

const START_TIME: Moment = Moment(1_000_000);
const WORKER: WorkerId = WorkerId(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_hours(1);

fn start_pool(worker_count: usize, slot_count: usize) -> Pool {
    let settings = PoolSettings { boot_timeout: DEFAULT_TIMEOUT, ..PoolSettings::default() };
    let mut pool = Pool::new(settings, 1);
    pool.set_size(PoolSize { target: worker_count, max_busy: worker_count, shed: false });
    let (slots, clock) = (slot_count.try_into().ok(), Some(START_TIME.0 as f64));
    let ready = Ready { protocol: VERSION, handlers: None, slots, clock };
    for action in run_step(&mut pool, START_TIME) {
        let Action::Spawn { worker, .. } = action else { unreachable!("{action:?}") };
        pool.handle_ready(worker, &ready, &[], START_TIME);
    }
    run_step(&mut pool, START_TIME);
    pool
}

fn run_step(pool: &mut Pool, now: Moment) -> Vec<Action> {
    let mut actions = Vec::new();
    pool.run_step(now);
    pool.take_actions(&mut actions);
    actions
}

/// Adds `job_count` jobs, and returns the worker and `seq` of each that is sent.
fn send_jobs(pool: &mut Pool, job_count: i64, payload_bytes: usize) -> Vec<(WorkerId, Seq)> {
    let build_job = |id| Job {
        id: JobId(id),
        claim: ClaimNumber(0),
        claimed_at: Timestamp(0),
        due_at: Timestamp(0),
        handler: Name::get_default(),
        queue: Name::get_default(),
        priority: 0,
        payload: Json::from_value(&"x".repeat(payload_bytes - 2)).unwrap(),
        retry_state: Default::default(),
        expires_at: None,
        overrides: None,
        progress: None,
        permit: None,
        unloaded_bytes: 0,
    };
    pool.add_claimed_jobs((0..job_count).map(build_job).map(Arc::new).collect(), START_TIME);
    let sent = run_step(pool, START_TIME).into_iter().filter_map(|action| match action {
        Action::Send { worker, seq, job, .. } => {
            assert_eq!(job.payload.as_str().len(), payload_bytes);
            Some((worker, seq))
        }
        _ => None,
    });
    sent.collect()
}

#[test]
fn releases_unread_job_whose_payload_was_freed() {
    let pool = &mut start_pool(2, 0);
    let (worker, seq) = send_jobs(pool, 1, 1 << 20)[0];
    assert!(pool.list_running_jobs(START_TIME).all(|(_, job, _)| job.estimate_bytes() < 1024));
    pool.handle_exit(worker, JobError::new("exit:1", "exited"), Some(seq), START_TIME);
    let actions = run_step(pool, START_TIME);
    assert!(!actions.iter().any(|action| matches!(action, Action::Send { .. })));
    assert!(actions.iter().any(|action| matches!(action, Action::Settle(settlement)
        if settlement.attempt.is_none() && matches!(settlement.transition, JobTransition::Requeue { .. }))));
}

#[test]
fn sends_no_job_to_worker_with_much_unread_input() {
    let pool = &mut start_pool(2, 10);
    pool.record_unsent_bytes(WORKER, 8 << 20);
    assert_eq!(
        (pool.compute_demand(START_TIME).free_slots, pool.count_unsent_bytes()),
        (10, 8 << 20)
    );
    assert_eq!(send_jobs(pool, 2, 10), [(WorkerId(2), 1), (WorkerId(2), 2)]);
    pool.record_unsent_bytes(WORKER, 0);
    assert_eq!(pool.compute_demand(START_TIME).free_slots, 18);
}

#[test]
fn excludes_pause_from_timeout() {
    for slot_count in [0, 10] {
        let pool = &mut start_pool(1, slot_count);
        send_jobs(pool, 1, 10);
        pool.handle_read_pause(WORKER, START_TIME + DEFAULT_TIMEOUT / 2);
        let resumed_at = START_TIME + 2 * DEFAULT_TIMEOUT;
        assert!(run_step(pool, resumed_at).is_empty());
        pool.handle_read_resume(WORKER, resumed_at);
        assert!(run_step(pool, resumed_at).is_empty());
        let deadline = resumed_at + DEFAULT_TIMEOUT / 2;
        assert_eq!(pool.find_next_deadline(resumed_at), Some(deadline));
        assert!(matches!(
            run_step(pool, deadline)[..],
            [Action::Stop { .. } | Action::Cancel { .. }, ..]
        ));
    }
}

#[test]
fn revokes_no_pipelined_job_during_pause() {
    let pool = &mut start_pool(1, 0);
    let (_, seq) = send_jobs(pool, 1, 10)[0];
    let response = WorkerResponse::Ended(AttemptResult::Snoozed(Duration::ZERO), None);
    pool.handle_response(WORKER, seq, response, START_TIME);
    assert_eq!(send_jobs(pool, 3, 10).len(), 3, "two jobs are pipelined");
    pool.handle_read_pause(WORKER, START_TIME);
    let now = START_TIME + Duration::from_secs(1);
    assert!(run_step(pool, now).is_empty());
    pool.handle_read_resume(WORKER, now);
    assert!(matches!(run_step(pool, now)[..], [Action::Settle(_), Action::Settle(_)]));
}
