//! Stands in for the tracer on architectures that have no interpreter.

use super::{Settings, Statistics, Trace};
use crate::address::{Pid, Tid};

/// Cannot be started on this architecture.
pub enum Tracer {}

impl Tracer {
    /// Says that tracing is not available.
    pub fn start(_: Settings, _: impl FnMut(&Trace) + Send + 'static) -> anyhow::Result<Self> {
        anyhow::bail!("software branch traces need x86-64, and this machine is {}", std::env::consts::ARCH)
    }

    /// Never called, as there is no tracer.
    pub fn notice(&mut self, _: Pid, _: Tid) {
        match *self {}
    }

    /// Never called, as there is no tracer.
    pub fn statistics(&self) -> Statistics {
        match *self {}
    }
}
