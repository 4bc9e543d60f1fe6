//! Reads and writes the fields of C structs that lie in byte slices.
//!
//! Offsets and types come from `sys`. Each access copies one scalar, so neither
//! alignment nor invalid bit patterns matter. The slice must cover the field.

use crate::sys;

pub(crate) trait Scalar: Copy {
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(*bytes.first_chunk().expect("the caller checked the length"))
            }

            #[inline]
            fn write(self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(&self.to_ne_bytes());
            }
        }
    )*};
}

scalars!(u8, u16, u32, u64, usize, i32, i64);

impl Scalar for bool {
    fn read(bytes: &[u8]) -> bool {
        bytes[0] != 0
    }

    fn write(self, bytes: &mut [u8]) {
        bytes[0] = self.into();
    }
}

/// `_field` is never called. It ties `F` to the field's type.
#[inline]
pub(crate) fn read<S, F: Scalar>(bytes: &[u8], offset: usize, _field: fn(&S) -> F) -> F {
    F::read(&bytes[offset..])
}

#[inline]
pub(crate) fn write<S, F: Scalar>(bytes: &mut [u8], offset: usize, _field: fn(&S) -> F, value: F) {
    value.write(&mut bytes[offset..]);
}

/// `offset!(Struct.field)` gives the offset of a field.
macro_rules! offset {
    ($struct:ident.$($field:ident).+) => {
        std::mem::offset_of!($crate::sys::$struct, $($field).+)
    };
}

/// `get!(bytes, Struct.field)` reads a field.
macro_rules! get {
    ($bytes:expr, $struct:ident.$($field:ident).+) => {
        $crate::layout::read(
            &$bytes[..],
            $crate::layout::offset!($struct.$($field).+),
            |it: &$crate::sys::$struct| it.$($field).+,
        )
    };
}

/// `set!(bytes, Struct.field, value)` writes a field.
macro_rules! set {
    ($bytes:expr, $struct:ident.$($field:ident).+, $value:expr) => {
        $crate::layout::write(
            &mut $bytes[..],
            $crate::layout::offset!($struct.$($field).+),
            |it: &$crate::sys::$struct| it.$($field).+,
            $value,
        )
    };
}

pub(crate) use {get, offset, set};

/// Rounds a length up, as Postgres's `MAXALIGN` does.
pub(crate) const fn max_align(length: usize) -> usize {
    length.next_multiple_of(sys::MAXIMUM_ALIGNOF as usize)
}

/// A cursor over untrusted bytes. Its errors give only the reason; the caller adds the position.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], String> {
        let (taken, rest) = self.0.split_at_checked(length).ok_or("its data is cut short")?;
        self.0 = rest;
        Ok(taken)
    }

    /// Takes the bytes of one `T`, to be read with `get!`.
    pub fn take_struct<T>(&mut self) -> Result<&'a [u8], String> {
        self.take(size_of::<T>())
    }

    pub fn scalar<T: Scalar>(&mut self) -> Result<T, String> {
        self.take_struct::<T>().map(T::read)
    }

    /// Reads `count` structs of type `T`. Nothing is allocated unless they are all there.
    pub fn array<T, U>(&mut self, count: i32, read: fn(&[u8]) -> U) -> Result<Vec<U>, String> {
        Ok(self.take_array::<T>(count)?.chunks_exact(size_of::<T>()).map(read).collect())
    }

    pub fn take_array<T>(&mut self, count: i32) -> Result<&'a [u8], String> {
        let count = usize::try_from(count).map_err(|_| format!("it has a count of {count}"))?;
        self.take(count * size_of::<T>())
    }

    /// Takes a string that ends with a zero byte, which is consumed and not returned.
    pub fn c_string(&mut self) -> Result<&'a [u8], String> {
        let length = self.0.iter().position(|byte| *byte == 0).unwrap_or(self.0.len());
        Ok(&self.take(length + 1)?[..length])
    }

    /// Fails if bytes are left over, because the layout is then not the one that we know.
    pub fn finish(self) -> Result<(), String> {
        match self.0.len() {
            0 => Ok(()),
            left => Err(format!("it has {left} bytes too many")),
        }
    }
}
