//! What truncating a relation's main fork does to its two maps.

use crate::layout::offset;
use crate::page::CONTENTS;
use crate::{BlockNumber, PAGE_SIZE, sys};

pub(crate) const VM_BITS: usize = sys::BITS_PER_HEAPBLOCK as usize;
pub(crate) const VM_ENTRIES: u32 = ((PAGE_SIZE - CONTENTS) * 8 / VM_BITS) as u32;
const FSM_INNER_NODES: usize = sys::FLINT_FSM_INNER_NODES as usize;
const FSM_SLOTS: u32 = sys::FLINT_FSM_NODES - sys::FLINT_FSM_INNER_NODES;

/// How a map's fork is cut. A fork that is shorter than `blocks` stays as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MapCut {
    /// The most blocks that the fork keeps.
    pub blocks: BlockNumber,
    /// Whether block `blocks - 1` covers removed pages too, and needs its tail cleared.
    pub clear_tail: bool,
}

/// Says how the visibility map is cut, as `visibilitymap_prepare_truncate` does.
pub fn vm_cut(main_blocks: BlockNumber) -> MapCut {
    let clear_tail = !main_blocks.is_multiple_of(VM_ENTRIES);
    MapCut { blocks: main_blocks.div_ceil(VM_ENTRIES), clear_tail }
}

/// Clears the bits of removed pages, which would pass as all-visible if the relation grew again.
pub fn clear_vm_tail(page: &mut [u8], main_blocks: BlockNumber) {
    let bits = (main_blocks % VM_ENTRIES) as usize * VM_BITS;
    let map = &mut page[CONTENTS..];
    map[bits / 8] &= (1 << (bits % 8)) - 1;
    map[bits / 8 + 1..].fill(0);
}

/// Says how the free space map is cut, as `FreeSpaceMapPrepareTruncateRel` does. Upper pages may go
/// on promising space that is gone; a search of the map repairs those as it meets them.
pub fn fsm_cut(main_blocks: BlockNumber) -> MapCut {
    // The pages of a three-level tree lie in depth-first order.
    let leaf = main_blocks / FSM_SLOTS;
    let block = leaf + (leaf / FSM_SLOTS + 1) + 1;
    let clear_tail = !main_blocks.is_multiple_of(FSM_SLOTS);
    MapCut { blocks: block + u32::from(clear_tail), clear_tail }
}

/// Clears the free space of removed pages, as `fsm_truncate_avail` does.
pub fn clear_fsm_tail(page: &mut [u8], main_blocks: BlockNumber) {
    let nodes = &mut page[CONTENTS + offset!(FSMPageData.fp_nodes)..];
    nodes[FSM_INNER_NODES + (main_blocks % FSM_SLOTS) as usize..].fill(0);
    for node in (0..FSM_INNER_NODES).rev() {
        let child = |index: usize| nodes.get(index).copied().unwrap_or(0);
        nodes[node] = child(2 * node + 1).max(child(2 * node + 2));
    }
}
