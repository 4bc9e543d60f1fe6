//! Prometheus metrics. Values that a service keeps anyway are read from it at each scrape.

use std::collections::HashMap;
use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, Result};

const VALID: &str = "metrics have fixed, valid names";
const BUCKETS: [f64; 11] = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

pub type Timings = LazyLock<HistogramVec>;
pub type Labels<'a> = &'a [(&'static str, &'a dyn std::fmt::Display)];

/// A histogram of seconds with one label, which every scrape includes.
pub fn timings(name: &str, help: &str, label: &str) -> HistogramVec {
    let options = HistogramOpts::new(name, help).buckets(BUCKETS.into());
    registered(prometheus::default_registry(), HistogramVec::new(options, &[label]))
}

fn registered<C: Collector + Clone + 'static>(registry: &Registry, metric: Result<C>) -> C {
    let metric = metric.expect(VALID);
    registry.register(Box::new(metric.clone())).expect(VALID);
    metric
}

#[derive(Default)]
pub struct Scrape {
    registry: Registry,
    gauges: HashMap<&'static str, GaugeVec>,
    counters: HashMap<&'static str, CounterVec>,
}

fn split(labels: Labels) -> (Vec<&'static str>, Vec<String>) {
    labels.iter().map(|(name, value)| (*name, value.to_string())).unzip()
}

impl Scrape {
    pub fn gauge(&mut self, name: &'static str, help: &str, labels: Labels, value: f64) {
        let (names, values) = split(labels);
        let new = || registered(&self.registry, GaugeVec::new(Opts::new(name, help), &names));
        self.gauges.entry(name).or_insert_with(new).with_label_values(&values).set(value);
    }

    pub fn flag(&mut self, name: &'static str, help: &str, labels: Labels, value: bool) {
        self.gauge(name, help, labels, u8::from(value).into());
    }

    /// Names something that does not yet go by the service's present secrets.
    pub fn pending(&mut self, what: impl std::fmt::Display) {
        let help = "What has yet to get a changed secret or certificate";
        self.flag("flint_rotation_pending", help, &[("what", &what)], true);
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: Labels, value: u64) {
        self.total(name, help, labels, value as f64);
    }

    /// A counter that can have fractions.
    pub fn total(&mut self, name: &'static str, help: &str, labels: Labels, value: f64) {
        let (names, values) = split(labels);
        let new = || registered(&self.registry, CounterVec::new(Opts::new(name, help), &names));
        let counter = self.counters.entry(name).or_insert_with(new);
        counter.with_label_values(&values).inc_by(value);
    }

    pub(crate) fn text(self) -> String {
        let mut families = self.registry.gather();
        families.extend(prometheus::gather());
        prometheus::TextEncoder::new().encode_to_string(&families).expect(VALID)
    }
}
