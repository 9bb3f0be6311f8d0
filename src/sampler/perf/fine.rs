//! Opens and closes the fine events that [`super::short_tasks`] asks for.

use nix::errno::Errno;
use perf_event_open_sys::bindings::perf_event_attr;

use super::Perf;
use super::rings::Lane;
use super::short_tasks::Change;
use crate::sampler::syscalls::{Counter, Scope};

impl Perf {
    pub(super) fn change_fine_events(&mut self, change: Change) {
        log::debug!("fine events: {change:?}");
        let Change::Open { parents } = change else {
            // Closing one takes it from every task that inherited it.
            return self
                .fine
                .drain()
                .for_each(|(id, _)| _ = self.ids.remove(&id));
        };
        for template in 0..self.templates.len() {
            let Some(attributes) = self.fine_form(template) else {
                continue;
            };
            for &tid in &parents {
                // A thread that has gone, or can't have them, keeps its usual samples.
                if let Err(errno) = self.open_fine(template, attributes, tid) {
                    log::debug!("no fine event for thread {tid}: {errno}");
                }
            }
        }
    }

    /// Its period is fixed, by how fast the event has counted so far. At a frequency, a hardware
    /// counter would still be finding its period when the task ends.
    fn fine_form(&self, index: usize) -> Option<perf_event_attr> {
        let template = Some(&self.templates[index]).filter(|it| it.lane == Lane::Samples)?;
        let interval = self.short_tasks.as_ref()?.interval(template.layout.event)?;
        let (mut value, mut running) = (0, 0);
        for open in self.open.iter().filter(|open| open.template == index) {
            let reading = open.counter.read().ok()?;
            value += u128::from(reading.value);
            running += u128::from(reading.running);
        }
        let period = (value * u128::from(interval)).checked_div(running)?;
        let mut attributes = template.prepared.attributes;
        attributes.set_freq(0);
        attributes.set_enable_on_exec(0);
        // A rare event's few occurrences would each be a sample.
        attributes.__bindgen_anon_1.sample_period = (period >= 10_000).then_some(period as u64)?;
        Some(attributes)
    }

    /// On all the template's CPUs or on none, since a thread's usual samples give way on all.
    fn open_fine(
        &mut self,
        template: usize,
        attributes: perf_event_attr,
        tid: i32,
    ) -> Result<(), Errno> {
        let open = |&cpu: &u32| {
            let counter = Counter::open(attributes, Scope::Task(tid), cpu)?;
            self.rings.connect(&counter, Lane::Samples, cpu)?;
            Ok((counter.id()?, counter))
        };
        let cpus = self.templates[template].prepared.cpus.iter();
        for (id, counter) in cpus.map(open).collect::<Result<Vec<_>, Errno>>()? {
            counter.set_enabled(true)?;
            self.ids.insert(id, template);
            self.fine.insert(id, counter);
        }
        Ok(())
    }
}
