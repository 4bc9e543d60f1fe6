//! Storing what a primary logs for its successors.

use std::collections::HashMap;

use bytes::Bytes;
use flint_pg::{BlockTag, Lsn};
use flint_proto::kept::{Message, Slot, Unlogged};

use super::writer::Writer;
use crate::store::{Key, Version};

impl Writer<'_> {
    pub fn keep(&mut self, message: Message) {
        let (batch, lsn) = (&mut self.batch, self.progress.end);
        match message {
            Message::SlotSaved(name, slot) => {
                // A slice would keep the buffer that it shares with other records.
                let body = Bytes::copy_from_slice(&slot.body);
                self.slots.insert(batch, lsn, name, (lsn, Slot { body, ..slot }));
                self.forget_unneeded_rewrites();
            }
            Message::SlotDropped(name) => {
                self.slots.remove(batch, lsn, &name);
                self.forget_unneeded_rewrites();
            }
            Message::Setting(name, value) => self.altered.insert(batch, lsn, name, (lsn, value)),
            Message::Statistics(all) => batch.push(Key::Statistics, lsn, Version::Whole(all)),
            Message::StatisticsChanged(some) => {
                batch.push(Key::Statistics, lsn, Version::Change(some));
            }
            Message::UnloggedChunk(tag, chunk) => {
                batch.push(Key::Unlogged(tag), lsn, Version::Whole(chunk));
                self.chunks.insert(batch, lsn, tag, ());
            }
            Message::CleanStop(relations, body) => {
                batch.push(Key::CleanStop, lsn, Version::Whole(body));
                self.remove_chunks_outside(&relations);
            }
        }
    }

    /// Removes the temporary slots, when the primary has stopped or been replaced.
    pub fn end_temporary_slots(&mut self) {
        self.slots.remove_all(&mut self.batch, self.progress.end, |_, (_, it)| !it.is_persistent);
        self.forget_unneeded_rewrites();
    }

    fn forget_unneeded_rewrites(&mut self) {
        let needed = self.slots.rows().values().filter_map(|(_, slot)| slot.restart_lsn).min();
        let is_unneeded = |start: &Lsn, _: &Lsn| needed.is_none_or(|lsn| *start < lsn);
        self.rewrites.remove_all(&mut self.batch, self.progress.end, is_unneeded);
    }

    /// Removes the chunks of relations that were dropped or truncated, or that a crash has emptied.
    fn remove_chunks_outside(&mut self, relations: &[Unlogged]) {
        let (batch, lsn) = (&mut self.batch, self.progress.end);
        let relations: HashMap<_, _> = relations.iter().map(|it| (it.rel, it)).collect();
        let is_gone = |tag: &BlockTag| {
            !relations.get(&tag.rel).is_some_and(|it| it.has_chunk(tag.fork, tag.block))
        };
        for tag in self.chunks.rows().keys().copied().filter(is_gone).collect::<Vec<_>>() {
            batch.push(Key::Unlogged(tag), lsn, Version::Absent);
            self.chunks.remove(batch, lsn, &tag);
        }
    }
}
