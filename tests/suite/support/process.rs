//! A child process that is killed, with its descendants, when the test ends.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat};
use shiftboss_worker::tree::{ProcessSnapshot, ProcessTreeSelector};

use super::wait::{wait_for_value, wait_until};

pub struct ChildProcess {
    pub child: Child,
    pub log_path: PathBuf,
}

pub fn send_signal(pid: i32, signal: Signal) {
    // The process may already have exited.
    let _ = kill(Pid::from_raw(pid), signal);
}

pub fn is_alive(pid: i32) -> bool {
    Process::new(pid).and_then(|process| process.stat()).is_ok_and(|stat| stat.state != 'Z')
}

pub fn get_peak_rss_mib(pid: i32) -> u64 {
    Process::new(pid).unwrap().status().unwrap().vmhwm.unwrap() >> 10
}

impl ChildProcess {
    pub fn get_pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn send_signal(&self, signal: Signal) {
        send_signal(self.get_pid(), signal);
    }

    /// Returns the combined standard output and standard error.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log_path).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_for_log(&self, expected: &str) {
        wait_until(&format!("the log to contain {expected:?}"), || {
            self.read_log().contains(expected)
        });
    }

    pub fn list_descendants(&self) -> Vec<Stat> {
        let selector = ProcessTreeSelector {
            subreaper: Some(Pid::from_raw(self.get_pid())),
            ..ProcessTreeSelector::default()
        };
        ProcessSnapshot::from_procfs().list_members(&selector).into_iter().cloned().collect()
    }

    /// Returns the pids of the running worker processes.
    pub fn list_worker_pids(&self) -> Vec<i32> {
        let is_worker = |stat: &Stat| stat.comm.starts_with("worker:") && stat.state != 'Z';
        let children =
            self.list_descendants().into_iter().filter(|stat| stat.ppid == self.get_pid());
        children.filter(is_worker).map(|stat| stat.pid).collect()
    }

    #[track_caller]
    pub fn wait_for_workers(&self, count: usize) -> Vec<i32> {
        wait_for_value(&format!("{count} workers"), || {
            Some(self.list_worker_pids()).filter(|pids| pids.len() == count)
        })
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for_value("the process to exit", || self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn wait_for_exit_code(&mut self) -> i32 {
        self.wait_for_exit().code().expect("the process was terminated by a signal")
    }

    /// Sends SIGTERM, and asserts exit code 0.
    #[track_caller]
    pub fn stop_gracefully(&mut self) {
        self.send_signal(Signal::SIGTERM);
        assert_eq!(self.wait_for_exit_code(), 0);
    }

    pub fn kill_process(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        if self.is_running() {
            let tree = self.list_descendants();
            self.kill_process();
            tree.iter().for_each(|stat| send_signal(stat.pid, Signal::SIGKILL));
        }
    }
}
