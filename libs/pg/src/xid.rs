//! Transaction and multixact ids.

use serde::{Deserialize, Serialize};

use crate::sys;

/// Defines a wrapper around an integer that prints and serialises as the integer.
macro_rules! number_type {
    ($(#[$attribute:meta])* $name:ident($inner:ty)) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[derive(derive_more::Debug, derive_more::Display)]
        #[debug("{self}")]
        #[serde(transparent)]
        pub struct $name($inner);

        impl $name {
            pub const fn new(value: $inner) -> Self {
                Self(value)
            }

            pub const fn get(self) -> $inner {
                self.0
            }
        }
    };
}

pub(crate) use number_type;

number_type! {
    /// A transaction id. It wraps around, so it has `precedes` in place of `Ord`.
    Xid(u32)
}

number_type! {
    /// A transaction id with its epoch, so that plain comparison is right.
    #[derive(PartialOrd, Ord)]
    FullXid(u64)
}

number_type! {
    /// A multixact's id. It wraps around, skipping 0.
    MultiXactId(u32)
}

impl Xid {
    pub const INVALID: Xid = Xid(0);
    pub const FIRST_NORMAL: Xid = Xid(sys::FLINT_FIRST_NORMAL_XID);

    pub const fn is_valid(self) -> bool {
        self.0 != 0
    }

    pub const fn is_normal(self) -> bool {
        self.0 >= Xid::FIRST_NORMAL.0
    }

    /// Compares as `TransactionIdPrecedes` does: the special xids come before every normal one.
    pub const fn precedes(self, other: Xid) -> bool {
        if self.is_normal() && other.is_normal() {
            (self.0.wrapping_sub(other.0) as i32) < 0
        } else {
            self.0 < other.0
        }
    }

    /// The next normal xid.
    pub const fn next(self) -> Xid {
        let next = Xid(self.0.wrapping_add(1));
        if next.is_normal() { next } else { Xid::FIRST_NORMAL }
    }
}

impl FullXid {
    pub const fn from_parts(epoch: u32, xid: Xid) -> FullXid {
        FullXid((epoch as u64) << 32 | xid.0 as u64)
    }

    pub const fn epoch(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub const fn xid(self) -> Xid {
        Xid(self.0 as u32)
    }

    /// The next normal xid.
    pub const fn next(self) -> FullXid {
        let epoch = FullXid(self.0 + 1).epoch();
        FullXid::from_parts(epoch, self.xid().next())
    }

    /// Gives `xid` the epoch that puts it nearest to `self`. Special xids get epoch 0.
    pub const fn widen(self, xid: Xid) -> FullXid {
        let distance = xid.0.wrapping_sub(self.0 as u32) as i32;
        match self.0.checked_add_signed(distance as i64) {
            Some(full) if xid.is_normal() => FullXid(full),
            _ => FullXid::from_parts(0, xid),
        }
    }

    /// What a next-xid counter at `self` becomes once `xid` has been seen in WAL.
    pub fn advanced_past(self, xid: Xid) -> FullXid {
        if xid.is_normal() { self.max(self.widen(xid).next()) } else { self }
    }
}

impl MultiXactId {
    pub const INVALID: MultiXactId = MultiXactId(0);
    pub const FIRST: MultiXactId = MultiXactId(1);

    pub const fn precedes(self, other: MultiXactId) -> bool {
        (self.0.wrapping_sub(other.0) as i32) < 0
    }

    /// The next valid id.
    pub const fn next(self) -> MultiXactId {
        if self.0 == u32::MAX { MultiXactId::FIRST } else { MultiXactId(self.0 + 1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comparison_wraps_except_for_special_xids() {
        assert!(Xid(u32::MAX).precedes(Xid(3)));
        assert!(!Xid(3).precedes(Xid(u32::MAX)));
        assert!(Xid(2).precedes(Xid(u32::MAX)));
        assert!(!Xid(7).precedes(Xid(7)));
        assert_eq!(Xid(u32::MAX).next(), Xid(3));
        assert_eq!(MultiXactId(u32::MAX).next(), MultiXactId(1));
    }

    #[test]
    fn the_counter_crosses_epochs_and_never_goes_back() {
        let next = FullXid::from_parts(4, Xid(u32::MAX - 1));
        assert_eq!(next.advanced_past(Xid(u32::MAX - 9)), next);
        assert_eq!(next.advanced_past(Xid::INVALID), next);
        assert_eq!(next.advanced_past(Xid(u32::MAX)), FullXid::from_parts(5, Xid(3)));
        assert_eq!(next.advanced_past(Xid(10)), FullXid::from_parts(5, Xid(11)));
        assert_eq!(FullXid::from_parts(5, Xid(10)).widen(next.xid()), next);
    }
}
