//! A metadata value. It keeps the type that the file gave it, so writing it back changes no byte.

use std::fmt;

use super::cursor::{HeaderCursor, HeaderFault, HeaderField};

/// The type number that introduces an array.
const ARRAY: u32 = 9;

macro_rules! values {
    ($($variant:ident($ty:ty) = $id:literal),* $(,)?) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($ty),)*
            Array(Array),
        }

        /// Values of one type. As in llama.cpp, arrays do not nest.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $($variant(Vec<$ty>),)*
        }

        $(
            impl From<$ty> for Value {
                fn from(value: $ty) -> Value {
                    Value::$variant(value)
                }
            }

            impl From<Vec<$ty>> for Value {
                fn from(items: Vec<$ty>) -> Value {
                    Value::Array(Array::$variant(items))
                }
            }
        )*

        impl Value {
            /// The type as a person reads it, such as `u32` or `[String]`.
            pub fn type_name(&self) -> &'static str {
                match self {
                    $(Value::$variant(_) => stringify!($ty),)*
                    $(Value::Array(Array::$variant(_)) => concat!("[", stringify!($ty), "]"),)*
                }
            }

            pub(super) fn read(cursor: &mut HeaderCursor) -> Result<Value, HeaderFault> {
                match u32::read(cursor)? {
                    $($id => <$ty>::read(cursor).map(Value::from),)*
                    ARRAY => match u32::read(cursor)? {
                        $($id => cursor.counted::<$ty>().map(Value::from),)*
                        other => Err(cursor.fault(format!("an array cannot hold type {other}"))),
                    },
                    other => Err(cursor.fault(format!("{other} is not a type of value"))),
                }
            }

            pub(super) fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Value::$variant(value) => {
                        u32::write(&$id, out);
                        value.write(out);
                    })*
                    $(Value::Array(Array::$variant(items)) => {
                        ARRAY.write(out);
                        u32::write(&$id, out);
                        (items.len() as u64).write(out);
                        for item in items {
                            item.write(out);
                        }
                    })*
                }
            }
        }

        impl Array {
            pub fn len(&self) -> usize {
                match self {
                    $(Array::$variant(items) => items.len(),)*
                }
            }

            fn item(&self, index: usize) -> Value {
                match self {
                    $(Array::$variant(items) => Value::$variant(items[index].to_owned()),)*
                }
            }
        }

        /// Strings are quoted and escaped, and an array shows only its start.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Value::$variant(value) => write!(f, "{value:?}"),)*
                    Value::Array(array) => array.fmt(f),
                }
            }
        }

        impl serde::Serialize for Value {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match self {
                    $(Value::$variant(value) => value.serialize(serializer),)*
                    $(Value::Array(Array::$variant(items)) => items.serialize(serializer),)*
                }
            }
        }
    };
}

values! {
    U8(u8) = 0, I8(i8) = 1, U16(u16) = 2, I16(i16) = 3, U32(u32) = 4, I32(i32) = 5, F32(f32) = 6,
    Bool(bool) = 7, String(String) = 8, U64(u64) = 10, I64(i64) = 11, F64(f64) = 12,
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::String(text.to_owned())
    }
}

impl Value {
    fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Value::U8(n) => n.into(),
            Value::I8(n) => n.into(),
            Value::U16(n) => n.into(),
            Value::I16(n) => n.into(),
            Value::U32(n) => n.into(),
            Value::I32(n) => n.into(),
            Value::U64(n) => n.into(),
            Value::I64(n) => n.into(),
            _ => return None,
        })
    }

    /// An integer of any width, unless it is negative.
    pub fn as_u64(&self) -> Option<u64> {
        self.as_integer()?.try_into().ok()
    }

    /// An integer of any width, if it fits.
    pub fn as_i64(&self) -> Option<i64> {
        self.as_integer()?.try_into().ok()
    }

    /// Any number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Value::F32(x) => Some(x.into()),
            Value::F64(x) => Some(x),
            _ => self.as_integer().map(|n| n as f64),
        }
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Value::Bool(flag) = self { Some(*flag) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Value::String(text) = self { Some(text) } else { None }
    }

    pub fn as_array(&self) -> Option<&Array> {
        if let Value::Array(array) = self { Some(array) } else { None }
    }

    /// An array of strings.
    pub fn as_strings(&self) -> Option<&[String]> {
        if let Value::Array(Array::String(items)) = self { Some(items) } else { None }
    }

    /// An array of integers of any width.
    pub fn as_ints(&self) -> Option<Vec<i64>> {
        self.as_array()?.iter().map(|item| item.as_i64()).collect()
    }

    /// An array of numbers of any type.
    pub fn as_floats(&self) -> Option<Vec<f32>> {
        self.as_array()?.iter().map(|item| item.as_f64().map(|x| x as f32)).collect()
    }

    /// Whether both would be stored as the same bytes. Unlike `==`, this holds for a NaN and itself.
    pub fn is_identical(&self, other: &Value) -> bool {
        self.to_bytes() == other.to_bytes()
    }

    /// As a file stores it.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }
}

impl Array {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value> {
        (0..self.len()).map(|index| self.item(index))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        let mut items: Vec<_> = self.iter().take(SHOWN).map(|item| item.to_string()).collect();
        if self.len() > SHOWN {
            items.push(format!("and {} more", self.len() - SHOWN));
        }
        write!(f, "[{}]", items.join(", "))
    }
}
