//! When the supervisor reads the inbox, suspends its wake-ups, and claims its rows directly.

use super::simulation::Simulation;
use crate::state::{Event, ExitConditions};

/// Inserts a row, announces it if `has_wakeup`, and then runs for `millis`.
fn insert_row(simulation: &mut Simulation, has_wakeup: bool, millis: u64) {
    simulation.inbox_row_count += 1;
    if has_wakeup {
        simulation.send_event(Event::InboxWakeup);
    }
    simulation.run_for_millis(millis);
}

#[test]
fn claims_announced_row_in_its_admission_and_stays_idle_afterwards() {
    let mut simulation = Simulation::with_jobs(2, 0, ExitConditions::default());
    insert_row(&mut simulation, true, 0);
    assert_eq!(simulation.history.started_ids, [1]);
    simulation.run_for_millis(5000);
    let history = &simulation.history;
    assert_eq!((history.claims.len(), history.inbox_reads.len()), (1, 1));
    assert_eq!(history.inbox_reads[0].1.suspension, None);
}

#[test]
fn queues_row_behind_due_jobs() {
    let mut simulation = Simulation::with_jobs(1, 2, ExitConditions::default());
    insert_row(&mut simulation, true, 0);
    simulation.complete_jobs(1);
    simulation.complete_jobs(1);
    assert_eq!(simulation.history.started_ids, [1, 2, 3]);
}

#[test]
fn does_not_claim_directly_while_fenced() {
    let mut simulation = Simulation::with_jobs(2, 1, ExitConditions::default());
    simulation.stalled_tasks.insert(crate::state::Task::Heartbeat);
    simulation.run_for_millis(55_000);
    insert_row(&mut simulation, true, 10);
    assert_eq!((simulation.inbox_row_count, &*simulation.history.started_ids), (0, &[1][..]));
}

#[test]
fn suspends_wakeups_and_paces_reads_only_during_stream() {
    let mut simulation = Simulation::with_jobs(1, 0, ExitConditions::default());
    (0..100).for_each(|_| insert_row(&mut simulation, true, 1));
    simulation.history.inbox_reads.clear();
    (0..500).for_each(|_| insert_row(&mut simulation, false, 1));
    let reads = &simulation.history.inbox_reads;
    assert_eq!(reads.len(), 100);
    let suspensions = reads.iter().filter(|(_, read)| read.suspension.is_some());
    let times = Vec::from_iter(suspensions.map(|(millis, _)| *millis));
    assert!(times.len() >= 5 && times.is_sorted_by(|time, next| next - time < 100), "{times:?}");
    // The cursor is between 100 and 200 ms, plus one interval, behind.
    assert!((395..=500).contains(&reads[99].1.after_id), "{:?}", reads[99]);

    simulation.run_for_millis(15_000);
    simulation.history.inbox_reads.clear();
    simulation.run_for_millis(15_000);
    assert_eq!((simulation.inbox_row_count, simulation.history.inbox_reads.len()), (0, 0));
}

#[test]
fn reads_at_increasing_intervals_after_poll_finds_unannounced_row() {
    let mut simulation = Simulation::with_jobs(2, 0, ExitConditions::default());
    insert_row(&mut simulation, false, 750);
    assert_eq!(simulation.history.started_ids, [1]);
    insert_row(&mut simulation, false, 15);
    assert_eq!(simulation.history.started_ids, [1, 2]);
    simulation.run_for_millis(30_000);
    let (last_read_millis, _) = simulation.history.inbox_reads.last().unwrap();
    assert!((10_000..12_000).contains(last_read_millis), "{last_read_millis}");
}
