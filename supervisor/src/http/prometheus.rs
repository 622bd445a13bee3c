//! `/metrics`. All values come from the store, so each server reports on all supervisors.

use std::fmt::{Display, Write};

use shiftboss_shared::model::PoolReport;
use shiftboss_shared::operations::{self, InstanceView, QueueStatus};
use shiftboss_shared::store::{self, Distribution, HISTOGRAM_BUCKETS, HandlerTotals, Store};

use super::response::{Result, build_response};

/// Writes the Prometheus text format.
#[derive(Default)]
struct MetricsWriter {
    text: String,
    family_name: &'static str,
}

impl MetricsWriter {
    fn start_family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family_name = name;
        self.text += &format!("# HELP shiftboss_{name} {help}\n# TYPE shiftboss_{name} {kind}\n");
    }

    fn write_sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels = Vec::from_iter(labels.iter().map(|(name, text)| {
            let escaped = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            format!("{name}=\"{escaped}\"")
        }));
        let (name, labels) = (self.family_name, labels.join(","));
        let _ = writeln!(self.text, "shiftboss_{name}{suffix}{{{labels}}} {value}");
    }

    fn write_queues(&mut self, queues: &[QueueStatus]) {
        self.start_family("jobs", "gauge", "Stored jobs. Buried jobs form the dead-letter queue.");
        for queue in queues {
            let counts = [
                ("pending", queue.pending),
                ("delayed", queue.delayed),
                ("processing", queue.processing),
                ("failed", queue.failed),
                ("completed", queue.completed),
                ("buried", queue.buried),
                ("cancelled", queue.cancelled),
            ];
            for (status, count) in counts {
                self.write_sample("", &[("queue", &queue.name), ("status", status)], count);
            }
        }
        let mut write_gauge = |name, help, get_value: fn(&QueueStatus) -> f64| {
            self.start_family(name, "gauge", help);
            for queue in queues {
                self.write_sample("", &[("queue", &queue.name)], get_value(queue));
            }
        };
        let help = "Time since the oldest pending job became due.";
        write_gauge("oldest_pending_seconds", help, |queue| {
            queue.oldest_pending_seconds.unwrap_or(0.0)
        });
        write_gauge("queue_paused", "1 while the queue is paused.", |queue| queue.paused.into());
    }

    fn write_attempts(&mut self, handlers: &[HandlerTotals]) {
        let help = "Attempts that completed, or that failed, timed out or crashed.";
        self.start_family("attempts_total", "counter", help);
        for totals in handlers {
            for (outcome, count) in [("completed", totals.completed), ("failed", totals.failed)] {
                self.write_sample("", &[("handler", &totals.handler), ("outcome", outcome)], count);
            }
        }
        self.start_family("run_seconds", "histogram", "Duration of attempts.");
        for totals in handlers {
            self.write_histogram(&totals.handler, &totals.run_times);
        }
        self.start_family("wait_seconds", "histogram", "Time from due time to first attempt.");
        for totals in handlers {
            self.write_histogram(&totals.handler, &totals.wait_times);
        }
    }

    fn write_histogram(&mut self, handler: &str, distribution: &Distribution) {
        let bounds = HISTOGRAM_BUCKETS.iter().map(|micros| (*micros as f64 / 1e6).to_string());
        let mut total = 0;
        for (bound, count) in bounds.chain(["+Inf".into()]).zip(&distribution.counts) {
            total += count;
            self.write_sample("_bucket", &[("handler", handler), ("le", &bound)], total);
        }
        self.write_sample("_sum", &[("handler", handler)], distribution.total_micros as f64 / 1e6);
        self.write_sample("_count", &[("handler", handler)], total);
    }

    fn write_instances(&mut self, instances: &[InstanceView]) {
        let help = "Supervisors that are alive, and dead ones not yet recovered.";
        self.start_family("supervisors", "gauge", help);
        for (state, is_alive) in [("alive", true), ("dead", false)] {
            let count = instances.iter().filter(|instance| instance.alive == is_alive).count();
            self.write_sample("", &[("state", state)], count);
        }
        let mut write_family = |name, kind, help, get_value: fn(&PoolReport) -> usize| {
            self.start_family(name, kind, help);
            for instance in instances.iter().filter(|instance| instance.alive) {
                let (host, id) = (&*instance.host, &*instance.id.to_string());
                for pool in &instance.report.pools {
                    let labels = [("host", host), ("supervisor", id), ("pool", &pool.name)];
                    self.write_sample("", &labels, get_value(pool));
                }
            }
        };
        write_family("pool_workers", "gauge", "Workers in the pool.", |pool| pool.workers);
        write_family("pool_busy_workers", "gauge", "Workers running a job.", |pool| pool.busy);
        write_family("pool_target_workers", "gauge", "Target pool size.", |pool| pool.target);
        let help = "Workers that exited unexpectedly.";
        write_family("worker_restarts_total", "counter", help, |pool| pool.restarts);
    }
}

pub(super) async fn render_metrics(store: &Store) -> Result {
    let mut writer = MetricsWriter::default();
    writer.write_queues(&operations::get_status(store, None).await?.queues);
    writer.write_attempts(&store::events::load_handler_totals(store).await?);
    writer.write_instances(&operations::list_instances(store).await?);
    Ok(build_response("text/plain; version=0.0.4; charset=utf-8", writer.text))
}
