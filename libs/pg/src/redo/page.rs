//! Line pointers and items, as `bufpage.c` handles them.

use std::ops::Range;

use crate::layout::{get, max_align, set};
use crate::{PAGE_SIZE, Xid, page, sys};

const HEADER: usize = sys::FLINT_PAGE_HEADER as usize;
const POINTER_BYTES: usize = size_of::<u32>();

/// A line pointer, which has bit fields of 15, 2 and 15 bits: an offset, a state and a length.
#[derive(Clone, Copy)]
pub struct Pointer(u32);

impl Pointer {
    pub const UNUSED: Pointer = Pointer::new(0, sys::LP_UNUSED, 0);
    pub const DEAD: Pointer = Pointer::new(0, sys::LP_DEAD, 0);

    pub const fn new(offset: usize, state: u32, length: usize) -> Pointer {
        Pointer(offset as u32 & 0x7FFF | state << 15 | (length as u32) << 17)
    }

    pub fn state(self) -> u32 {
        self.0 >> 15 & 3
    }

    pub fn bytes(self) -> Range<usize> {
        let offset = self.0 as usize & 0x7FFF;
        offset..offset + (self.0 >> 17) as usize
    }
}

/// Invariant: `HEADER <= lower <= upper <= special <= PAGE_SIZE`. Items lie between `upper`
/// and `special`, so writing to one cannot break that.
pub struct Page<'a>(&'a mut [u8; PAGE_SIZE]);

impl<'a> Page<'a> {
    pub fn open(bytes: &'a mut [u8; PAGE_SIZE]) -> Option<Page<'a>> {
        let page = Page(bytes);
        let is_sound = !page::is_new(page.0) && page::is_well_formed(page.0);
        (is_sound && page.lower() >= HEADER && page.lower().is_multiple_of(POINTER_BYTES))
            .then_some(page)
    }

    pub fn init(bytes: &'a mut [u8; PAGE_SIZE], special_bytes: usize) -> Page<'a> {
        let special = (PAGE_SIZE - special_bytes) as u16;
        let size_and_version = (PAGE_SIZE as u32 | sys::PG_PAGE_LAYOUT_VERSION) as u16;
        bytes.fill(0);
        set!(bytes, PageHeaderData.pd_lower, HEADER as u16);
        set!(bytes, PageHeaderData.pd_upper, special);
        set!(bytes, PageHeaderData.pd_special, special);
        set!(bytes, PageHeaderData.pd_pagesize_version, size_and_version);
        Page(bytes)
    }

    fn lower(&self) -> usize {
        get!(self.0, PageHeaderData.pd_lower).into()
    }

    fn items(&self) -> Range<usize> {
        get!(self.0, PageHeaderData.pd_upper).into()..get!(self.0, PageHeaderData.pd_special).into()
    }

    pub fn special(&mut self) -> &mut [u8] {
        let start = self.items().end;
        &mut self.0[start..]
    }

    pub fn set_flag(&mut self, flag: u32, on: bool) {
        let others = get!(self.0, PageHeaderData.pd_flags) & !(flag as u16);
        set!(self.0, PageHeaderData.pd_flags, if on { others | flag as u16 } else { others });
    }

    pub fn note_prunable(&mut self, xid: Xid) {
        let oldest = Xid::new(get!(self.0, PageHeaderData.pd_prune_xid));
        if !oldest.is_valid() || xid.precedes(oldest) {
            set!(self.0, PageHeaderData.pd_prune_xid, xid.get());
        }
    }

    /// The number of the last line pointer. The first is number 1.
    pub fn last(&self) -> u16 {
        ((self.lower() - HEADER) / POINTER_BYTES) as u16
    }

    fn pointers(&mut self) -> &mut [[u8; POINTER_BYTES]] {
        let lower = self.lower();
        self.0[HEADER..lower].as_chunks_mut().0
    }

    fn slot(&mut self, number: u16) -> Option<&mut [u8; POINTER_BYTES]> {
        self.pointers().get_mut(usize::from(number).checked_sub(1)?)
    }

    pub fn pointer(&mut self, number: u16) -> Option<Pointer> {
        self.slot(number).map(|slot| Pointer(u32::from_le_bytes(*slot)))
    }

    pub fn set_pointer(&mut self, number: u16, pointer: Pointer) -> Option<()> {
        self.slot(number).map(|slot| *slot = pointer.0.to_le_bytes())
    }

    pub fn item(&mut self, number: u16) -> Option<&mut [u8]> {
        let (bytes, items) = (self.pointer(number)?.bytes(), self.items());
        (items.start <= bytes.start && bytes.end <= items.end).then(|| &mut self.0[bytes])
    }

    /// Makes room for a heap's item, under a new line pointer or an unused one.
    pub fn place(&mut self, number: u16, length: usize) -> Option<&mut [u8]> {
        if u32::from(number) > sys::FLINT_HEAP_TUPLES_MAX {
            return None;
        }
        match self.pointer(number) {
            Some(old) if old.state() != sys::LP_UNUSED || !old.bytes().is_empty() => None,
            Some(_) => self.allocate(number, length),
            None => self.insert(number, length),
        }
    }

    /// Makes room for an item, and moves the line pointers from `number` on up by one.
    pub fn insert(&mut self, number: u16, length: usize) -> Option<&mut [u8]> {
        let (lower, last) = (self.lower() + POINTER_BYTES, self.last());
        if !(1..=last + 1).contains(&number) || lower > self.items().start {
            return None;
        }
        set!(self.0, PageHeaderData.pd_lower, lower as u16);
        self.pointers().copy_within(usize::from(number) - 1..last.into(), number.into());
        self.allocate(number, length)
    }

    pub fn append(&mut self, item: &[u8]) -> Option<()> {
        self.insert(self.last() + 1, item.len()).map(|room| room.copy_from_slice(item))
    }

    fn allocate(&mut self, number: u16, length: usize) -> Option<&mut [u8]> {
        let upper = self.items().start.checked_sub(max_align(length))?;
        if upper < self.lower() {
            return None;
        }
        set!(self.0, PageHeaderData.pd_upper, upper as u16);
        self.set_pointer(number, Pointer::new(upper, sys::LP_NORMAL, length))?;
        Some(&mut self.0[upper..upper + length])
    }

    /// Packs the items at the end in the order of their pointers, like `PageRepairFragmentation`.
    pub fn repack(&mut self) -> Option<()> {
        let (before, items) = (*self.0, self.items());
        let mut upper = items.end;
        for number in 1..=self.last() {
            let pointer = self.pointer(number)?;
            let (start, length) = (pointer.bytes().start, pointer.bytes().len());
            if pointer.state() == sys::LP_UNUSED {
                self.set_pointer(number, Pointer::UNUSED)?;
            } else if length > 0 {
                let padded = before[..items.end].get(start..start + max_align(length))?;
                upper = upper.checked_sub(padded.len()).filter(|upper| *upper >= items.start)?;
                self.0[upper..upper + padded.len()].copy_from_slice(padded);
                self.set_pointer(number, Pointer::new(upper, pointer.state(), length))?;
            }
        }
        set!(self.0, PageHeaderData.pd_upper, upper as u16);
        self.drop_unused_pointers(0);
        Some(())
    }

    /// Shortens the line pointers by the unused ones at their end, down to `count_min`.
    pub fn drop_unused_pointers(&mut self, count_min: usize) {
        let is_unused =
            |slot: &[u8; 4]| Pointer(u32::from_le_bytes(*slot)).state() == sys::LP_UNUSED;
        let pointers = self.pointers();
        let used = pointers.iter().rposition(|slot| !is_unused(slot)).map_or(0, |index| index + 1);
        let kept = used.max(count_min).min(pointers.len());
        let has_free = pointers[..kept].iter().any(is_unused);
        set!(self.0, PageHeaderData.pd_lower, (HEADER + kept * POINTER_BYTES) as u16);
        self.set_flag(sys::PD_HAS_FREE_LINES, has_free);
    }
}
