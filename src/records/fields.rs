//! Reads the fields of a record in the byte order of the machine that wrote it. Running out gives
//! `None`.

use crate::cursor::Cursor;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ByteOrder {
    #[default]
    Little,
    Big,
}

impl ByteOrder {
    pub fn read(self, bytes: &[u8]) -> Fields<'_> {
        Fields {
            order: self,
            cursor: Cursor(bytes),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub order: ByteOrder,
    cursor: Cursor<'a>,
}

impl<'a> Fields<'a> {
    pub fn rest(&self) -> &'a [u8] {
        self.cursor.0
    }

    pub fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.cursor.take(length)
    }

    pub fn c_string(&mut self) -> &'a [u8] {
        self.cursor.c_string()
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.cursor.u16().map(|value| {
            if self.order == ByteOrder::Big {
                value.swap_bytes()
            } else {
                value
            }
        })
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.cursor.u32().map(|value| {
            if self.order == ByteOrder::Big {
                value.swap_bytes()
            } else {
                value
            }
        })
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.cursor.u64().map(|value| {
            if self.order == ByteOrder::Big {
                value.swap_bytes()
            } else {
                value
            }
        })
    }
}
