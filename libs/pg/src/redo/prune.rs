//! Redo of pruning and freezing a heap page, as in `heap_xlog_prune_freeze`.

use super::change::{Change, has};
use super::page::{Page, Pointer};
use super::tuple::Tuple;
use crate::layout::{Reader, get, offset};
use crate::sys;

type Number = [u8; 2];

pub fn apply(change: Change, page: &mut Page) -> Option<()> {
    let flags = get!(change.main(size_of::<sys::xl_heap_prune>() as u32)?, xl_heap_prune.flags);
    let mut data = Reader(change.data());
    let mut plans = &[][..];
    if has(flags, sys::XLHP_HAS_FREEZE_PLANS) {
        let header = data.take(offset!(xlhp_freeze_plans.plans)).ok()?;
        let count = get!(header, xlhp_freeze_plans.nplans);
        plans = data.take_array::<sys::xlhp_freeze_plan>(count.into()).ok()?;
    }
    let mut numbers = |flag, each: i32| -> Option<&[Number]> {
        let count: u16 = if has(flags, flag) { data.scalar().ok()? } else { 0 };
        Some(data.take_array::<Number>(each * i32::from(count)).ok()?.as_chunks().0)
    };
    let redirected = numbers(sys::XLHP_HAS_REDIRECTIONS, 2)?;
    let dead = numbers(sys::XLHP_HAS_DEAD_ITEMS, 1)?;
    let unused = numbers(sys::XLHP_HAS_NOW_UNUSED_ITEMS, 1)?;

    for [from, to] in redirected.as_chunks().0 {
        let pointer = Pointer::new(u16::from_ne_bytes(*to).into(), sys::LP_REDIRECT, 0);
        page.set_pointer(u16::from_ne_bytes(*from), pointer)?;
    }
    for (numbers, pointer) in [(dead, Pointer::DEAD), (unused, Pointer::UNUSED)] {
        numbers.iter().try_for_each(|it| page.set_pointer(u16::from_ne_bytes(*it), pointer))?;
    }
    if redirected.len() + dead.len() + unused.len() > 0 {
        match has(flags, sys::XLHP_CLEANUP_LOCK) {
            true => page.repack()?,
            false => page.drop_unused_pointers(1),
        }
    }

    for plan in plans.chunks_exact(size_of::<sys::xlhp_freeze_plan>()) {
        // Only a tuple that an ancient VACUUM FULL moved has these.
        if get!(plan, xlhp_freeze_plan.frzflags) != 0 {
            return None;
        }
        for _ in 0..get!(plan, xlhp_freeze_plan.ntuples) {
            let mut tuple = Tuple::at(page, data.scalar().ok()?)?;
            tuple.set_xmax(get!(plan, xlhp_freeze_plan.xmax));
            let mask = get!(plan, xlhp_freeze_plan.t_infomask);
            tuple.set_masks(mask, get!(plan, xlhp_freeze_plan.t_infomask2));
        }
    }
    data.finish().ok()
}
