//! Command handlers.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [passes_job_to_command_and_allows_dispatch, stores_binary_output_as_lossy_text],
    SQLITE => [
        maps_exit_status_to_outcome,
        substitutes_fields_as_single_arguments,
        bounds_memory_for_large_output,
        resets_descriptors_and_signals_for_command,
    ],
}

fn passes_job_to_command_and_allows_dispatch(env: &TestEnvironment) {
    env.write_script(
        "parent",
        r#"echo "$SHIFTBOSS_JOB_ID $SHIFTBOSS_ATTEMPT $SHIFTBOSS_HANDLER $SHIFTBOSS_QUEUE"
           cat > "$SHIFTBOSS_RESULT"
           cd / && shiftboss dispatch child > /dev/null"#,
    );
    env.write_config(
        "table_prefix = \"own_\"\n[handlers.parent]\ncommand = [\"./parent\"]\nqueue = \"q\"\n\
         [handlers.child]\ncommand = \"true\"",
    );
    env.dispatch_job("parent", json!({ "a": [1] }));
    assert_contains(&env.run_successfully("flush"), "Completed 2 jobs");
    let job = env.get_job(1);
    assert_eq!(job["attempts"][0]["output"], "1 1 parent q\n");
    assert_eq!(job["result"], json!({ "a": [1] }));
}

fn stores_binary_output_as_lossy_text(env: &TestEnvironment) {
    env.write_config("[handlers.binary]\ncommand = ['printf', 'a\\000b\\377c😀']");
    env.dispatch_job("binary", json!({}));
    env.run_successfully("flush");
    assert_eq!(env.get_job(1)["attempts"][0]["output"], "a\u{fffd}b\u{fffd}c😀");
}

fn maps_exit_status_to_outcome(env: &TestEnvironment) {
    env.write_config("[defaults]\nbackoff = 0\n[handlers.sh]\ncommand = ['sh', '-c', '{line}']");
    let cases = [
        ("exit 3", "exit:3", 3),
        ("exit 65", "exit:65", 1),
        ("kill -USR1 $$", "signal:SIGUSR1", 3),
        ("kill -TERM $$", "signal:SIGTERM", 3),
    ];
    let ids = cases.map(|(line, ..)| env.dispatch_job("sh", json!({ "line": line })));
    let invalid_id = env.dispatch_job("sh", json!({ "line": "echo nonsense > $SHIFTBOSS_RESULT" }));
    env.assert_exit_code(3, "flush --workers 3");
    assert_eq!(env.get_outcomes(invalid_id), "completed");
    assert_eq!(env.get_job(invalid_id)["attempts"][0]["error"]["type"], "invalid_result");
    for (id, (_, error_type, attempt_count)) in ids.into_iter().zip(cases) {
        let job = env.get_job(id);
        assert_eq!((&job["status"], &job["error"]["type"]), (&json!("buried"), &json!(error_type)));
        assert_eq!(job["attempts_spent"], attempt_count);
    }
}

fn substitutes_fields_as_single_arguments(env: &TestEnvironment) {
    env.write_config(
        "[handlers.show]\ncommand = ['sh', '-c', 'printf \"[%s]\" \"$@\"; cat', 'sh', '{a}']",
    );
    for payload in [json!({ "a": "x y; $(touch hacked)" }), json!({}), json!({ "a": "-rf" })] {
        env.dispatch_job("show", payload);
    }
    env.assert_exit_code(3, "flush");
    assert_eq!(env.get_job(1)["attempts"][0]["output"], "[x y; $(touch hacked)]");
    assert_contains(env.get_job(2)["error"]["message"].as_str().unwrap(), "no field \"a\"");
    assert_contains(env.get_job(3)["error"]["message"].as_str().unwrap(), "option");
    assert!(!env.get_path("hacked").exists());
}

fn bounds_memory_for_large_output(env: &TestEnvironment) {
    let write_command = "head -c 104857600 /dev/zero | tr '\\0' x";
    env.write_script("flood", &format!("{write_command}; {write_command} >&2; wc -c; sleep 600 &"));
    env.write_config("[handlers.flood]\ncommand = ['./flood']\noutput_dir = 'logs'");
    let id = env.dispatch_job("flood", json!("p".repeat((5 << 20) - 2)));
    let mut supervisor = env.start_cli("work");
    let job = env.wait_for_status(id, "completed");

    let output = job["attempts"][0]["output"].as_str().unwrap();
    assert!(output.len() < 66_000 && output.ends_with("x5242880\n"));
    assert_contains(&output[..100], "cut");
    assert_eq!(env.get_path("logs/1-1.log").metadata().unwrap().len(), (200 << 20) + 8);
    for pid in supervisor.list_worker_pids().into_iter().chain([supervisor.get_pid()]) {
        assert!(get_peak_rss_mib(pid) < 100);
    }
    supervisor.stop_gracefully();
}

fn resets_descriptors_and_signals_for_command(env: &TestEnvironment) {
    env.write_script(
        "look",
        "ls /proc/self/fd | xargs; grep -E 'SigBlk|SigIgn' /proc/self/status; env",
    );
    env.write_config("[handlers.look]\ncommand = ['./look']");
    env.dispatch_job("look", json!({}));
    let line =
        "trap '' PIPE USR1; NOTIFY_SOCKET=$TEST_DIRECTORY/socket exec shiftboss flush 7< look";
    assert_eq!(env.run_command(env.build_shell_command(line)).code, 0);
    let job = env.get_job(1);
    let output = job["attempts"][0]["output"].as_str().unwrap();
    // Descriptor 3 is the directory that `ls` reads.
    assert!(output.starts_with("0 1 2 3\n") && !output.contains("NOTIFY_SOCKET"), "{output}");
    for mask in output.lines().filter_map(|line| line.strip_prefix("Sig")?.split('\t').nth(1)) {
        // The mask excludes the two higher signals, which the C library reserves.
        assert_eq!(u64::from_str_radix(mask, 16).unwrap() & 0x7fff_ffff, 0, "{output}");
    }
}
