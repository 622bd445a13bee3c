//! The store contract, which every backend must satisfy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shiftboss_shared::model::{
    AttemptExecution, AttemptResult, ClaimNumber, Failure, InstanceId, Job, JobError, JobId, Json,
    Moment, Name, NewJob, Policy, Settings, Settlement, Span, Status,
};
use shiftboss_shared::operations;
use shiftboss_shared::store::{self, ClaimRequest, JobFilter, Registration, Store};

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        claims_by_queue_order_then_priority_then_age,
        claims_each_job_once_under_concurrency,
        ignores_repeated_settlement,
        cancels_and_claims_individual_jobs_of_bulk_enqueue,
        fences_recovered_instance,
        releases_abandoned_claim_without_counting_attempt,
        promotes_due_jobs_and_expires_unstarted_jobs,
        deduplicates_concurrent_dispatches_by_key,
        matches_reference_model_in_counts_and_lists,
        bounds_payload_bytes_per_claim,
        isolates_installations_in_one_database,
        creates_store_once_on_concurrent_first_open,
        rejects_newer_format,
        drops_every_table,
    ],
}

fn parse_name(text: &str) -> Name {
    text.parse().unwrap()
}

fn build_job() -> NewJob {
    NewJob::new(parse_name("act"), Json::default())
}

async fn enqueue_jobs(store: &Store, jobs: impl IntoIterator<Item = NewJob>) -> Vec<i64> {
    let local_policy = Policy::default();
    let mut transaction = store::jobs::begin_enqueue(store, &local_policy).await.unwrap();
    let receipts = transaction.add_jobs(&jobs.into_iter().collect::<Vec<_>>()).await.unwrap();
    transaction.commit().await.unwrap();
    receipts.iter().map(|receipt| receipt.id.0).collect()
}

/// A registered instance that claims and settles jobs without a supervisor process.
struct TestInstance {
    store: Store,
    id: InstanceId,
    claim_count: i64,
}

impl TestInstance {
    async fn new(store: &Store) -> Self {
        let registration = Registration {
            host: "elsewhere".into(),
            pid: 1,
            config: String::new(),
            selection: String::new(),
            lock_token: "0".into(),
            lease: Duration::from_secs(60),
        };
        Self {
            id: store::instances::register_instance(store, &registration).await.unwrap(),
            store: store.clone(),
            claim_count: 0,
        }
    }

    fn build_request(&mut self, queues: &[&str], limit: usize) -> ClaimRequest {
        self.claim_count += 1;
        ClaimRequest {
            max_payload_bytes: 16 << 20,
            instance: self.id,
            number: ClaimNumber(self.claim_count),
            queues: queues.iter().map(|queue| parse_name(queue)).collect(),
            limit,
            free_slots: 1,
            pool: 0,
            slots: 1000,
            after: None,
            filter: None,
            scan: None,
        }
    }

    async fn claim_from_queues(&mut self, queues: &[&str], limit: usize) -> Vec<Arc<Job>> {
        let request = self.build_request(queues, limit);
        let claim = store::claims::claim_jobs(&self.store, &request).await.unwrap();
        self.settle_jobs(&claim.unrunnable).await;
        claim.jobs
    }

    async fn claim_jobs(&mut self, limit: usize) -> Vec<Arc<Job>> {
        self.claim_from_queues(&["default"], limit).await
    }

    /// Returns the number of `settlements` that the fence rejected.
    async fn settle_jobs(&self, settlements: &[Settlement]) -> usize {
        store::claims::settle_jobs(&self.store, self.id, settlements).await.unwrap().len()
    }
}

fn build_settlement(job: &Arc<Job>, result: AttemptResult) -> Settlement {
    let execution =
        AttemptExecution { started: Moment::now(), finished: Moment::now(), output: None };
    Settlement::from_attempt(Arc::clone(job), &Settings::default(), result, execution, || 0.5)
}

fn build_completion(job: &Arc<Job>) -> Settlement {
    build_settlement(
        job,
        AttemptResult::Done {
            result: Ok(None),
            follow_ups: Default::default(),
            artifacts: [].into(),
        },
    )
}

fn build_failure(job: &Arc<Job>, retry_in: Option<Duration>) -> Settlement {
    let error = JobError::new("E", "no");
    build_settlement(
        job,
        AttemptResult::Failed(Failure { error, retry: retry_in.is_some(), retry_in }),
    )
}

fn get_ids(jobs: &[Arc<Job>]) -> Vec<i64> {
    jobs.iter().map(|job| job.id.0).collect()
}

fn claims_by_queue_order_then_priority_then_age(env: &TestEnvironment) {
    env.block_on(async {
        let store = env.open_store().await;
        let placements = [("b", i16::MAX), ("a", 0), ("a", i16::MIN), ("a", 5), ("a", 0), ("A", 9)];
        let jobs = placements.map(|(queue_name, priority)| NewJob {
            queue: Some(parse_name(queue_name)),
            priority,
            ..build_job()
        });
        let ids = enqueue_jobs(&store, jobs).await;
        let mut instance = TestInstance::new(&store).await;
        assert_eq!(get_ids(&instance.claim_from_queues(&["a", "b"], 2).await), [ids[3], ids[1]]);
        assert_eq!(
            get_ids(&instance.claim_from_queues(&["a", "c", "b"], 9).await),
            [ids[4], ids[2], ids[0]]
        );
    });
}

fn claims_each_job_once_under_concurrency(env: &TestEnvironment) {
    env.block_on(async {
        let enqueued_ids = enqueue_jobs(&env.open_store().await, vec![build_job(); 1500]).await;
        let mut tasks = Vec::new();
        for limit in [1, 7, 20, 133] {
            let mut instance = TestInstance::new(&env.open_store().await).await;
            tasks.push(tokio::spawn(async move {
                let mut claimed_ids = Vec::new();
                while let jobs @ [_, ..] = &instance.claim_jobs(limit).await[..] {
                    claimed_ids.extend(get_ids(jobs));
                }
                claimed_ids
            }));
        }
        let mut claimed_ids = Vec::new();
        for task in tasks {
            claimed_ids.extend(task.await.unwrap());
        }
        claimed_ids.sort_unstable();
        assert_eq!(claimed_ids, enqueued_ids);
    });
}

fn cancels_and_claims_individual_jobs_of_bulk_enqueue(env: &TestEnvironment) {
    env.block_on(async {
        let (store, mut rng) = (env.open_store().await, fastrand::Rng::with_seed(3));
        let is_urgent = |id: &i64| (1000..1500).contains(id);
        let jobs = (1..=2000).map(|id| NewJob { priority: is_urgent(&id).into(), ..build_job() });
        let mut pending_ids = enqueue_jobs(&store, jobs).await;
        pending_ids.sort_by_key(|id| !is_urgent(id));
        let mut instance = TestInstance::new(&store).await;
        while !pending_ids.is_empty() {
            let cancelled_id = pending_ids.remove(rng.usize(..pending_ids.len()));
            store::jobs::cancel_jobs(&store, &[JobId(cancelled_id)], false).await.unwrap();
            let expected: Vec<i64> =
                pending_ids.drain(..rng.usize(1..150).min(pending_ids.len())).collect();
            assert_eq!(get_ids(&instance.claim_jobs(expected.len().max(1)).await), expected);

            let before = Some(JobId(rng.i64(1..2000)));
            let filter =
                JobFilter { status: Some(Status::Pending), before, ..JobFilter::default() };
            let listed = store::jobs::list_jobs(&store, &filter, 0, 70, false).await.unwrap().0;
            let pending: BTreeSet<_> =
                pending_ids.iter().map(|id| JobId(*id)).filter(|id| Some(*id) < before).collect();
            assert!(listed.iter().map(|job| job.id).eq(pending.into_iter().rev().take(70)));
            assert!(listed.iter().all(|job| job.status == Status::Pending));
        }
    });
    assert_eq!(env.count_jobs("processing") + env.count_jobs("cancelled"), 2000);
}

fn ignores_repeated_settlement(env: &TestEnvironment) {
    env.block_on(async {
        let store = env.open_store().await;
        enqueue_jobs(&store, vec![build_job(); 3]).await;
        let mut instance = TestInstance::new(&store).await;
        let jobs = instance.claim_jobs(3).await;
        let parent = build_settlement(
            &jobs[0],
            AttemptResult::Done {
                result: Ok(None),
                follow_ups: vec![build_job()].into(),
                artifacts: [].into(),
            },
        );
        let settlements = [parent, build_failure(&jobs[1], Some(Duration::ZERO))];
        assert_eq!(instance.settle_jobs(&settlements).await, 0);
        // A newer claim of the same instance now holds the retried job.
        assert_eq!(instance.claim_jobs(9).await.len(), 2);
        assert_eq!(instance.settle_jobs(&settlements).await, 2);
    });
    assert_eq!([env.count_jobs("completed"), env.count_jobs("processing")], [1, 3]);
    assert_eq!([env.get_outcomes(1), env.get_outcomes(2)], ["completed", "failed"]);
}

fn fences_recovered_instance(env: &TestEnvironment) {
    env.block_on(async {
        let store = env.open_store().await;
        enqueue_jobs(&store, vec![build_job(); 2]).await;
        let (mut old, mut new) = (TestInstance::new(&store).await, TestInstance::new(&store).await);
        let claimed_jobs = old.claim_jobs(1).await;

        let stale = store::instances::list_instances(&store).await.unwrap().remove(0);
        tokio::time::sleep(Duration::from_millis(5)).await;
        assert!(
            store::instances::renew_lease(
                &store,
                old.id,
                &Default::default(),
                Duration::from_secs(9)
            )
            .await
            .unwrap()
        );
        assert_eq!(
            store::instances::recover_instance(&store, &stale).await.unwrap(),
            None,
            "the instance has sent a newer heartbeat"
        );

        let dead = store::instances::list_instances(&store).await.unwrap().remove(0);
        assert_eq!(
            store::instances::recover_instance(&store, &dead).await.unwrap().unwrap().requeued,
            1
        );
        assert!(
            !store::instances::renew_lease(
                &store,
                old.id,
                &Default::default(),
                Duration::from_secs(9)
            )
            .await
            .unwrap()
        );
        assert!(
            store::claims::claim_jobs(&store, &old.build_request(&["default"], 1)).await.is_err()
        );
        let reclaimed_jobs = new.claim_jobs(1).await;
        assert_eq!(
            (reclaimed_jobs[0].id, reclaimed_jobs[0].retry_state.counted_attempts),
            (claimed_jobs[0].id, 0)
        );
        assert_eq!(old.settle_jobs(&[build_failure(&claimed_jobs[0], None)]).await, 1);
        assert_eq!(new.settle_jobs(&[build_completion(&reclaimed_jobs[0])]).await, 0);
    });
    assert_eq!(env.get_outcomes(1), "lost completed");
    assert_eq!(env.get_job(2)["status"], "pending");
}

fn releases_abandoned_claim_without_counting_attempt(env: &TestEnvironment) {
    env.block_on(async {
        let store = env.open_store().await;
        enqueue_jobs(&store, vec![build_job(); 3]).await;
        let mut instance = TestInstance::new(&store).await;
        instance.claim_jobs(2).await;
        instance.claim_jobs(1).await;
        store::claims::release_claims(&store, instance.id, &[ClaimNumber(1), ClaimNumber(7)])
            .await
            .unwrap();
    });
    assert_eq!([env.count_jobs("pending"), env.count_jobs("processing")], [2, 1]);
    assert_eq!(env.get_outcomes(1), "");
}

fn promotes_due_jobs_and_expires_unstarted_jobs(env: &TestEnvironment) {
    env.block_on(async {
        let store = env.open_store().await;
        let (short_delay, long_delay) =
            (Some(Span(Duration::from_millis(200))), Some(Span(Duration::from_secs(86_400))));
        let jobs = [
            NewJob { delay: short_delay, ..build_job() },
            NewJob { delay: long_delay, ..build_job() },
            NewJob { expires: short_delay, ..build_job() },
            NewJob { delay: long_delay, expires: short_delay, ..build_job() },
        ];
        enqueue_jobs(&store, jobs).await;
        while let Some(wait) = store::maintenance::run_overdue_tasks(&store)
            .await
            .unwrap()
            .next_due
            .filter(|delay| *delay < Duration::from_secs(9))
        {
            tokio::time::sleep(wait).await;
        }
        assert_eq!(get_ids(&TestInstance::new(&store).await.claim_jobs(9).await), [1]);
    });
    assert_eq!([env.count_jobs("delayed"), env.count_jobs("buried")], [1, 2]);
    assert_eq!([3, 4].map(|id| env.get_job(id)["error"]["type"].clone()), ["expired", "expired"]);
}

fn deduplicates_concurrent_dispatches_by_key(env: &TestEnvironment) {
    env.block_on(async {
        let build_keyed_job =
            |key: &str| NewJob { idempotency_key: Some(key.into()), ..build_job() };
        let mut tasks = Vec::new();
        for _ in 0..6 {
            let store = env.open_store().await;
            tasks.push(async move {
                operations::dispatch_job(&store, &Policy::default(), build_keyed_job("k"))
                    .await
                    .unwrap()
            });
        }
        let receipts = tokio::task::JoinSet::from_iter(tasks).join_all().await;
        assert_eq!(receipts.iter().filter(|receipt| !receipt.deduplicated).count(), 1);
        assert!(receipts.iter().all(|receipt| receipt.id == receipts[0].id));

        let long_key = "k".repeat(5000);
        let other_queue_job = NewJob { queue: Some(parse_name("other")), ..build_keyed_job("k") };
        let jobs = [
            build_keyed_job("K"),
            build_keyed_job("k "),
            other_queue_job,
            build_keyed_job(&long_key),
            build_keyed_job(&long_key),
        ];
        let ids = enqueue_jobs(&env.open_store().await, jobs).await;
        assert_eq!(ids[3], ids[4]);
    });
    assert_eq!(env.count_jobs("pending"), 5);
}

fn matches_reference_model_in_counts_and_lists(env: &TestEnvironment) {
    env.block_on(async {
        let (store, mut rng) = (env.open_store().await, fastrand::Rng::with_seed(7));
        let mut instance = TestInstance::new(&store).await;
        let (mut model, mut claimed_jobs) = (BTreeMap::new(), Vec::<Arc<Job>>::new());
        for _ in 0..120 {
            if rng.u8(..3) == 0 {
                let queue = Some(parse_name(["a", "b"][rng.usize(..2)]));
                let delay = (rng.u8(..4) == 0).then_some(Span(Duration::from_secs(999)));
                let new_job = NewJob { queue, delay, priority: rng.i16(-2..3), ..build_job() };
                let added = enqueue_jobs(&store, vec![new_job; rng.usize(1..12)]).await;
                model.extend(added.into_iter().map(|id| (id, Status::Pending)));
            }
            claimed_jobs.extend(instance.claim_from_queues(&["a", "b"], rng.usize(1..5)).await);
            model.extend(claimed_jobs.iter().map(|job| (job.id.0, Status::Processing)));
            rng.shuffle(&mut claimed_jobs);
            let mut settlements = Vec::new();
            for job in claimed_jobs.split_off(rng.usize(..=claimed_jobs.len())) {
                let unstarted = if job.retry_state.counted_attempts > 0 {
                    Status::Failed
                } else {
                    Status::Pending
                };
                let retried = if job.retry_state.counted_attempts == 2 {
                    Status::Buried
                } else {
                    Status::Failed
                };
                let (settlement, status) = match rng.u8(..5) {
                    0 => (Settlement::release_job(Arc::clone(&job)), unstarted),
                    1 => (
                        build_failure(&job, Some(Duration::from_secs(rng.u64(..2) * 999))),
                        retried,
                    ),
                    2 => (build_failure(&job, None), Status::Buried),
                    _ => (build_completion(&job), Status::Completed),
                };
                model.insert(job.id.0, status);
                settlements.push(settlement);
            }
            assert_eq!(instance.settle_jobs(&settlements).await, 0);
        }

        let queues = operations::get_status(&store, None).await.unwrap().queues;
        let counted = queues.iter().fold([0; 6], |sum, queue| {
            let counts = [
                queue.pending + queue.delayed,
                queue.processing,
                queue.failed,
                queue.completed,
                queue.buried,
                0,
            ];
            std::array::from_fn(|index| sum[index] + counts[index] as usize)
        });
        for (status, counted) in [
            Status::Pending,
            Status::Processing,
            Status::Failed,
            Status::Completed,
            Status::Buried,
            Status::Cancelled,
        ]
        .into_iter()
        .zip(counted)
        {
            let expected = model.iter().rev().filter(|(_, job_status)| **job_status == status);
            let expected: Vec<JobId> = expected.map(|(id, _)| JobId(*id)).collect();
            assert_eq!(counted, expected.len(), "{status:?}");
            let mut filter = JobFilter { status: Some(status), ..JobFilter::default() };
            let mut listed = Vec::new();
            while let page @ [.., last] =
                &store::jobs::list_jobs(&store, &filter, 0, 16, false).await.unwrap().0[..]
            {
                assert!(page.iter().all(|job| job.status == status));
                listed.extend(page.iter().map(|job| job.id));
                filter.before = Some(last.id);
            }
            assert_eq!(listed, expected, "{status:?}");
        }
    });
}

fn bounds_payload_bytes_per_claim(env: &TestEnvironment) {
    env.block_on(async {
        let store = env.open_store().await;
        let payload = Json::from_value(&"x".repeat(3 << 20)).unwrap();
        enqueue_jobs(&store, vec![NewJob { payload, ..build_job() }; 5]).await;
        assert_eq!(get_ids(&TestInstance::new(&store).await.claim_jobs(1000).await), [1, 2]);
    });
    assert_eq!(env.count_jobs("pending"), 3);
}

fn isolates_installations_in_one_database(env: &TestEnvironment) {
    let location_flags = ["", "--table-prefix other_", "--schema tenant"];
    for (count, flags) in (1..).zip(location_flags) {
        env.dispatch_jobs(count, &format!("act {flags}"), json!({}));
    }
    env.run_successfully("flush --schema tenant -- ./test-worker");
    let pending = location_flags
        .map(|flags| env.run_json(&format!("status {flags}"))["queues"][0]["pending"].take());
    assert_eq!(pending, [1, 2, 0]);
}

fn creates_store_once_on_concurrent_first_open(env: &TestEnvironment) {
    let mut processes: Vec<_> = (0..8).map(|_| env.start_cli("dispatch act")).collect();
    assert!(processes.iter_mut().all(|process| process.wait_for_exit_code() == 0));
    assert_eq!(
        processes.iter().filter(|process| process.read_log().contains("Created a store")).count(),
        1
    );
    assert_eq!(env.count_jobs("pending"), 8);
}

fn rejects_newer_format(env: &TestEnvironment) {
    env.run_successfully("migrate");
    env.connect_sql()
        .run_sql("INSERT INTO shiftboss_migrations (format, applied_at) VALUES (99, 0)");
    for command in ["status", "dispatch act", "migrate", "flush -- ./test-worker"] {
        env.assert_command_fails(1, command, "format 99");
    }
}

fn drops_every_table(env: &TestEnvironment) {
    env.dispatch_job("act", json!({}));
    env.assert_command_fails(2, "migrate --drop", "--yes");
    env.run_successfully("migrate --drop --yes");
    env.assert_command_fails(1, "status", "no Shiftboss store");
    // A remaining table would make the new migration fail.
    assert_eq!(env.dispatch_job("act", json!({})), 1);
}
