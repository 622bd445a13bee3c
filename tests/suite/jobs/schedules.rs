//! Schedules. Tick calculation, including daylight saving, has unit tests in virtual time.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        adds_lists_pauses_and_removes_schedule,
        applies_missed_tick_policy,
        keeps_interval_across_restarts,
        enqueues_one_job_per_tick_with_many_tickers,
        applies_overlap_policy,
        ticks_other_schedules_when_one_is_corrupt,
        stops_only_schedule_with_stored_step_beyond_range,
    ],
    SQLITE => [
        ticks_declared_schedule_only_with_its_config,
        ticks_in_one_shot_work_but_not_in_flush,
        rejects_invalid_schedules,
        requires_both_day_fields_with_wildcard_step,
        loads_missing_zones_from_bundle,
        reads_local_zone_from_env_file,
        reports_unknown_zone_in_timestamp,
    ],
}

fn count_schedule_jobs(env: &TestEnvironment, schedule: &str) -> usize {
    env.run_json(&format!("list --all --schedule {schedule}")).as_array().unwrap().len()
}

/// Moves every schedule's next tick `seconds` into the past, as if no ticker had run.
fn advance_schedule_time(env: &TestEnvironment, seconds: i64) {
    let shift = seconds * 1_000_000;
    env.connect_sql().run_sql(&format!(
        "UPDATE shiftboss_schedules SET next_at = next_at - {shift}, wake_at = wake_at - {shift}"
    ));
}

fn adds_lists_pauses_and_removes_schedule(env: &TestEnvironment) {
    let payload = r#"{"z":1.50,"a":9007199254740993,"é":"🚀"}"#;
    let add = format!(
        "schedule add echo --cron '0 3 * * *' --timezone Asia/Tokyo --queue q --payload '{payload}'"
    );
    assert!(env.run_json(&add)["next_run_at"].as_str().unwrap().ends_with("T18:00:00.000000Z"));
    env.assert_command_fails(1, &add, "--replace");
    env.run_successfully(&format!("{add} --replace --priority 3"));
    assert_contains(&env.run_successfully("schedule list --queue q"), "0 3 * * * Asia/Tokyo");
    assert_eq!(env.run_json("schedule list --queue other"), json!([]));

    env.run_successfully("schedule pause echo");
    advance_schedule_time(env, 86_400);
    assert_eq!(env.run_json("schedule run"), json!([]));
    env.run_successfully("schedule resume echo");
    assert_eq!(
        env.run_json("schedule run"),
        json!([]),
        "ticks missed during a pause must not be enqueued"
    );
    advance_schedule_time(env, 86_400);
    assert_eq!(env.run_json("schedule run"), json!([{ "schedule": "echo", "id": 1 }]));
    assert_eq!(env.run_json("schedule list")[0]["last_job"], 1);

    env.run_successfully("schedule remove echo");
    env.assert_command_fails(1, "schedule pause echo", "no schedule echo");
    env.run_successfully("flush --queue q -- ./test-worker");
    assert_contains(&env.run_successfully("inspect 1 --json"), &format!(r#""result":{payload}"#));
    assert_eq!(
        (&env.get_job(1)["priority"], &env.get_job(1)["schedule"]),
        (&json!(3), &json!("echo"))
    );
}

fn applies_missed_tick_policy(env: &TestEnvironment) {
    let policies = ["once", "skip", "all"];
    for missed in policies {
        env.run_successfully(&format!(
            "schedule add act --name {missed} --every 1h --missed {missed} --overlap allow"
        ));
    }
    // One tick within its grace period, one tick past it, and 100 ticks.
    for (seconds, totals) in [(3600, [1, 1, 1]), (3600 + 600, [2, 1, 2]), (100 * 3600, [3, 1, 102])]
    {
        advance_schedule_time(env, seconds);
        env.run_successfully("schedule run");
        assert_eq!(policies.map(|name| count_schedule_jobs(env, name)), totals);
    }
}

fn keeps_interval_across_restarts(env: &TestEnvironment) {
    env.write_config("[schedules.often]\nhandler = 'act'\nevery = '2s'");
    wait_until("a tick", || {
        let mut ticker = env.start_cli("schedule work");
        ticker.wait_for_log("ticking schedules");
        std::thread::sleep(Duration::from_millis(200));
        ticker.stop_gracefully();
        count_schedule_jobs(env, "often") > 0
    });
}

fn enqueues_one_job_per_tick_with_many_tickers(env: &TestEnvironment) {
    env.write_config("retention = 0");
    let mut supervisors = [(); 5].map(|()| env.start_supervisor(""));
    let start = jiff::Timestamp::now() + Duration::from_secs(1);
    let times = format!("--start {start} --end {}", start + Duration::from_millis(5950));
    let added = env
        .run_json(&format!("schedule add act --every 100ms {times} --overlap allow --missed all"));
    // On a slow host, the first ticks are past before the schedule exists.
    let first: jiff::Timestamp = added["next_run_at"].as_str().unwrap().parse().unwrap();
    let tick_count = 60 - (first.duration_since(start).as_secs_f64() * 10.0).round() as usize;
    let mut rng = fastrand::Rng::with_seed(28);
    wait_until("the last tick", || {
        let supervisor = &mut supervisors[rng.usize(..5)];
        if rng.bool() {
            supervisor.kill_process()
        } else {
            supervisor.stop_gracefully()
        }
        *supervisor = env.start_supervisor("");
        env.run_json("schedule list")[0]["next_run_at"].is_null()
    });
    wait_until("the jobs to be run and pruned", || env.run_json("list") == json!([]));
    assert_eq!(
        env.list_started_ids().into_iter().collect::<std::collections::BTreeSet<_>>().len(),
        tick_count
    );
}

fn applies_overlap_policy(env: &TestEnvironment) {
    let policies = ["skip", "allow", "buffer"];
    for overlap in policies {
        env.run_successfully(&format!(
            "schedule add act --name {overlap} --every 1h --overlap {overlap}"
        ));
    }
    for _ in 0..3 {
        advance_schedule_time(env, 3600);
        env.run_successfully("schedule run");
    }
    assert_eq!(policies.map(|name| count_schedule_jobs(env, name)), [1, 3, 1]);
    let mut supervisor = env.start_supervisor("");
    env.wait_for_job_count("completed", 6);
    assert_eq!(policies.map(|name| count_schedule_jobs(env, name)), [1, 3, 2]);
    supervisor.stop_gracefully();
}

fn ticks_other_schedules_when_one_is_corrupt(env: &TestEnvironment) {
    env.run_successfully("schedule add act --name bad --every 1h");
    env.run_successfully("schedule add act --name good --every 1h");
    env.connect_sql().run_sql("UPDATE shiftboss_schedules SET definition = '{' WHERE name = 'bad'");
    advance_schedule_time(env, 3600);
    assert_contains(&env.run_cli("schedule run").stderr, "schedule bad cannot tick");
    assert_eq!(count_schedule_jobs(env, "good"), 1);
    assert_contains(&env.run_successfully("schedule list"), "corrupt");
    env.run_successfully("schedule remove bad");
}

fn stops_only_schedule_with_stored_step_beyond_range(env: &TestEnvironment) {
    env.run_successfully("schedule add act --name bad --cron '*/45 * * * *'");
    env.run_successfully("schedule add act --name good --every 1h --key tenant");
    env.connect_sql().run_sql(
        "UPDATE shiftboss_schedules
         SET definition = REPLACE(REPLACE(definition, '*/45', '*/90'), 'tenant', '{tenant}')",
    );
    advance_schedule_time(env, 3600);
    let stderr = env.run_cli("schedule run").stderr;
    assert_contains(&stderr, "schedule bad cannot tick");
    assert_contains(&stderr, "the step 90 exceeds the minute range");
    assert_eq!([count_schedule_jobs(env, "bad"), count_schedule_jobs(env, "good")], [0, 1]);
    assert_contains(&env.run_successfully("schedule list"), "cannot tick");
    let listed = &env.run_json("schedule list")[0];
    assert_contains(listed["error"].as_str().unwrap(), "the step 90 exceeds the minute range");
    assert_eq!(listed["handler"], "act");
    env.run_successfully("schedule add act --name bad --every 90m --replace");
    advance_schedule_time(env, 5400);
    env.run_successfully("schedule run");
    assert_eq!(count_schedule_jobs(env, "bad"), 1);
}

fn requires_both_day_fields_with_wildcard_step(env: &TestEnvironment) {
    let year = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).year() + 1;
    for day in 1..=3 {
        let start = jiff::civil::Date::new(year, 1, day).unwrap();
        let added = env.run_json(&format!(
            "schedule add act --replace --cron '0 0 */2 * mon' --start {start}"
        ));
        let date: jiff::civil::Date = added["next_run_at"].as_str().unwrap()[..10].parse().unwrap();
        assert_eq!((date.weekday(), date.day() % 2), (jiff::civil::Weekday::Monday, 1), "{date}");
    }
}

/// Returns a version 1 TZif file for a zone with the constant offset `offset_seconds`.
fn encode_fixed_zone(offset_seconds: i32) -> Vec<u8> {
    let counts = [0_u32, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    [b"TZif".as_slice(), &[0; 16], &counts, &offset_seconds.to_be_bytes(), b"\0\0FIX\0"].concat()
}

fn loads_missing_zones_from_bundle(env: &TestEnvironment) {
    // The host's only zone has a different offset than in the bundle, to show which one is used.
    env.write_file("zoneinfo/Asia/Tokyo", encode_fixed_zone(3600));
    let run_in_zone = |local_zone: &str, arguments: &str| {
        let mut command = env.build_shell_command(&format!("shiftboss {arguments}"));
        command.env("TZDIR", env.get_path("zoneinfo")).env("TZ", local_zone);
        let output = env.run_command(command);
        assert_eq!(output.code, 0, "{arguments}: {}", output.stderr);
        output.stdout
    };
    let year = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).year() + 1;
    let add = "schedule add act --replace --overlap allow --json";
    for (zone, utc_time) in [
        ("Asia/Tokyo", "11:00"),
        ("Africa/Nairobi", "09:00"),
        ("US/Eastern", "17:00"),
        ("Asia/Calcutta", "06:30"),
    ] {
        let noon = format!("{year}-01-15T12:00");
        let expected = format!(r#""next_run_at":"{year}-01-15T{utc_time}:00"#);
        let cron = format!("{add} --cron '0 12 * * *' --timezone {zone} --start {year}-01-15");
        assert_contains(&run_in_zone(zone, &format!("{add} --every 1h --start {noon}")), &expected);
        assert_contains(
            &run_in_zone("UTC", &format!("{add} --every 1h --start '{noon}[{zone}]'")),
            &expected,
        );
        assert_contains(&run_in_zone("UTC", &cron), &expected);
        assert_contains(&run_in_zone(zone, "schedule list"), &format!("{year}-01-15 12:00:00"));
        advance_schedule_time(env, 800 * 86_400);
        assert_contains(&run_in_zone("UTC", "schedule run"), "Enqueued 1 job");
    }
}

fn reads_local_zone_from_env_file(env: &TestEnvironment) {
    env.write_file("env", "TZ=Asia/Calcutta");
    env.write_config(
        "env_file = 'env'\n[schedules.s]\nhandler = 'act'\nevery = 60\nstart = 2020-01-01",
    );
    let add = "shiftboss schedule add act --cron @daily --timezone Africa/Nairobi";
    assert_contains(
        &env.run_command(env.build_shell_command(&format!("unset TZ; {add}"))).stdout,
        " 02:30:00",
    );
    let add = "shiftboss schedule add act --replace --every 1h --start 2020-01-01T12:00";
    assert_eq!(
        env.run_command(
            env.build_shell_command(&format!("unset TZ; {add} && shiftboss schedule run"))
        )
        .code,
        0
    );
    assert_eq!(
        get_column(&env.run_json("schedule list"), "start"),
        json!(["2020-01-01T06:30:00.000000Z", "2019-12-31T18:30:00.000000Z"])
    );
}

fn reports_unknown_zone_in_timestamp(env: &TestEnvironment) {
    let cause = "\"Europe/Berln\" is not a known time zone";
    env.assert_command_fails(2, "dispatch act --at '2020-01-01T12:00[Europe/Berln]'", cause);
    for option in ["at", "expires"] {
        let line = format!("TZ=Europe/Berln shiftboss dispatch act --{option} 2020-01-01");
        assert_contains(
            &env.run_command(env.build_shell_command(&line)).stderr,
            &format!("TZ={cause}"),
        );
    }
}

fn ticks_declared_schedule_only_with_its_config(env: &TestEnvironment) {
    env.write_config(
        "[handlers.echo]\nqueue = 'reports'
         [schedules.nightly]\nhandler = 'echo'\ncron = '@daily'\noverlap = 'allow'\nstart = 2020-01-01T00:00:00Z
         payload = { z = 1, from = 2020-01-01 }",
    );
    env.run_successfully("schedule run");
    advance_schedule_time(env, 86_400);
    env.write_file("other.toml", "");
    assert_eq!(env.run_json("schedule run --config other.toml"), json!([]));
    env.run_successfully("schedule run");
    assert_eq!(env.get_job(1)["queue"], "reports");
    assert_contains(&env.run_successfully("inspect 1"), r#"{"z":1,"from":"2020-01-01"}"#);

    let mut supervisor = env.start_supervisor("");
    env.write_config("[schedules.new]\nhandler = 'act'\nevery = '200ms'");
    env.run_successfully("reload");
    wait_until("the new schedule to tick", || count_schedule_jobs(env, "new") > 0);
    supervisor.stop_gracefully();
}

fn ticks_in_one_shot_work_but_not_in_flush(env: &TestEnvironment) {
    env.run_successfully("schedule add act --every 1h");
    advance_schedule_time(env, 3600);
    env.run_successfully("flush -- ./test-worker");
    env.run_successfully("work --stop-when-empty --no-schedule -- ./test-worker");
    env.run_successfully("work --max-time 1s --no-schedule -- ./test-worker");
    assert_eq!(env.list_starts().len(), 0);
    env.run_successfully("work --stop-when-empty -- ./test-worker");
    assert_eq!(env.list_starts().len(), 1);
}

fn rejects_invalid_schedules(env: &TestEnvironment) {
    for (flags, cause) in [
        ("--cron '61 * * * *'", "61 * * * *"),
        ("--cron '0 0 30 2 *'", "can never fire"),
        ("--cron '*/90 * * * *'", "the step 90 exceeds the minute range 0-59"),
        ("--cron @daily --timezone Mars/Olympus", "Mars/Olympus"),
        ("--every 0", "100ms"),
        ("--every 1h --end 2020-01-01", "--end"),
        ("--every 1h --expires 2040-01-01", "duration"),
        ("--every 1h --cron @daily", "--cron"),
        ("", "--every"),
    ] {
        env.assert_command_fails(2, &format!("schedule add act {flags}"), cause);
    }
    env.write_config("\n[schedules.s]\nhandler = 'act'\ncron = '0 0 31 4 *'");
    env.assert_command_fails(2, "schedule run", "line 2: the cron expression");
    assert!(env.is_remote() || !env.get_path("shiftboss.db").exists());
}
