//! Small maps that can be read whole as of any LSN.
//!
//! A map is one key. Each insert or removal is a change to it, and the whole
//! map is stored again once the changes outnumber or outweigh its rows. So a change
//! costs a constant on average, and a read costs the map's size whatever its
//! history.

use std::collections::BTreeMap;

use flint_pg::Lsn;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::{Batch, Key, Result, StoreView, TableId, Version, decode, encode};

/// A map is stored whole after no fewer changes than this, even if it is nearly empty.
const CHANGES_MIN: usize = 32;
const CHANGE_BYTES_MIN: usize = 64 << 10;

pub struct Table<K, V> {
    id: TableId,
    rows: BTreeMap<K, V>,
    /// How many changes there have been since the map was last stored whole.
    changes: usize,
    change_bytes: usize,
    /// The size of the rows when they are encoded.
    row_bytes: usize,
}

fn size_of_row(key: &impl Serialize, value: &impl Serialize) -> usize {
    postcard::experimental::serialized_size(&(key, value)).expect("every row can be encoded")
}

impl<K, V> Table<K, V>
where
    K: Ord + Serialize + DeserializeOwned,
    V: Serialize + DeserializeOwned,
{
    pub fn new(id: TableId) -> Self {
        Table { id, rows: BTreeMap::new(), changes: 0, change_bytes: 0, row_bytes: 0 }
    }

    pub fn load(view: &mut StoreView<'_>, id: TableId) -> Result<Self> {
        let chain = view.chain(Key::Table(id))?;
        let mut rows: BTreeMap<K, V> =
            chain.base.map(|base| decode(&base)).transpose()?.unwrap_or_default();
        for (_, change) in &chain.changes {
            match decode(change)? {
                (key, Some(value)) => rows.insert(key, value),
                (key, None) => rows.remove(&key),
            };
        }
        let change_bytes = chain.changes.iter().map(|(_, change)| change.len()).sum();
        let row_bytes = rows.iter().map(|(key, value)| size_of_row(key, value)).sum();
        Ok(Table { id, rows, changes: chain.changes.len(), change_bytes, row_bytes })
    }

    /// An estimate, with the tree's nodes half full.
    pub fn memory_bytes(&self) -> usize {
        self.rows.len() * 2 * size_of::<(K, V)>() + self.row_bytes
    }

    pub fn rows(&self) -> &BTreeMap<K, V> {
        &self.rows
    }

    pub fn insert(&mut self, batch: &mut Batch, lsn: Lsn, key: K, value: V) {
        let change = encode(&(&key, Some(&value)));
        self.row_bytes += size_of_row(&key, &value);
        self.row_bytes -= self.rows.get(&key).map_or(0, |old| size_of_row(&key, old));
        self.rows.insert(key, value);
        self.record(batch, lsn, Version::Change(change));
    }

    pub fn remove(&mut self, batch: &mut Batch, lsn: Lsn, key: &K) {
        if let Some(old) = self.rows.remove(key) {
            self.row_bytes -= size_of_row(key, &old);
            self.record(batch, lsn, Version::Change(encode(&(key, None::<&V>))));
        }
    }

    pub fn remove_all(&mut self, batch: &mut Batch, lsn: Lsn, goes: impl Fn(&K, &V) -> bool)
    where
        K: Clone,
    {
        let keys = self.rows.iter().filter(|(key, value)| goes(key, value)).map(|(key, _)| key);
        keys.cloned().collect::<Vec<_>>().iter().for_each(|key| self.remove(batch, lsn, key));
    }

    /// Leaves rows out without recording it, so every load must leave out the same ones.
    pub fn ignoring(mut self, is_ignored: impl Fn(&V) -> bool) -> Self {
        self.rows.retain(|_, value| !is_ignored(value));
        self.row_bytes = self.rows.iter().map(|(key, value)| size_of_row(key, value)).sum();
        self
    }

    fn record(&mut self, batch: &mut Batch, lsn: Lsn, change: Version) {
        self.changes += 1;
        self.change_bytes += change.payload().len();
        if self.changes > self.rows.len().max(CHANGES_MIN)
            || self.change_bytes > (2 * self.row_bytes).max(CHANGE_BYTES_MIN)
        {
            (self.changes, self.change_bytes) = (0, 0);
            batch.put(Key::Table(self.id), lsn, &self.rows);
        } else {
            batch.push(Key::Table(self.id), lsn, change);
        }
    }
}
