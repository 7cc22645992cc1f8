//! The types that a setting can have, and their forms in JSON and in GGUF metadata.

use hf2q_formats::gguf::Value;
use hf2q_formats::json;
use serde_json::Value as Json;

/// A type of setting.
pub trait SettingType: Sized {
    const EXPECTED: &'static str;
    fn from_value(value: &Value) -> Option<Self>;
    fn to_value(&self) -> Value;

    /// A config that passed through YAML or a command line may have a number in quotes.
    fn from_json(json: &Json) -> Option<Self> {
        Self::from_value(&value_of(json)?).or_else(|| Self::from_value(&json::number(json)?.into()))
    }
}

impl SettingType for usize {
    const EXPECTED: &'static str = "a whole number below 2^32";

    fn from_value(value: &Value) -> Option<usize> {
        // Some tools save 8192 as 8192.0.
        value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(x)).map(|x| x as usize)
    }

    fn to_value(&self) -> Value {
        Value::U32(*self as u32)
    }
}

impl SettingType for u64 {
    const EXPECTED: &'static str = "a whole number";

    fn from_value(value: &Value) -> Option<u64> {
        value.as_u64().or_else(|| usize::from_value(value).map(|small| small as u64))
    }

    fn to_value(&self) -> Value {
        Value::U64(*self)
    }
}

impl SettingType for f32 {
    const EXPECTED: &'static str = "a number that is finite and not negative";

    fn from_value(value: &Value) -> Option<f32> {
        value.as_f64().map(|x| x as f32).filter(|x| x.is_finite() && *x >= 0.0)
    }

    fn to_value(&self) -> Value {
        Value::F32(*self)
    }
}

impl SettingType for bool {
    const EXPECTED: &'static str = "true or false";

    fn from_value(value: &Value) -> Option<bool> {
        value.as_bool()
    }

    fn from_json(json: &Json) -> Option<bool> {
        json::flag(json)
    }

    fn to_value(&self) -> Value {
        Value::Bool(*self)
    }
}

impl SettingType for String {
    const EXPECTED: &'static str = "a string";

    fn from_value(value: &Value) -> Option<String> {
        value.as_str().map(str::to_owned)
    }

    fn to_value(&self) -> Value {
        Value::String(self.clone())
    }
}

/// A type that a list of settings can hold.
pub trait ListItem: SettingType {
    fn to_array(items: &[Self]) -> Value;
}

impl ListItem for usize {
    fn to_array(items: &[usize]) -> Value {
        items.iter().map(|item| *item as i32).collect::<Vec<_>>().into()
    }
}

macro_rules! plain_items {
    ($($ty:ty),*) => {$(
        impl ListItem for $ty {
            fn to_array(items: &[$ty]) -> Value {
                items.to_vec().into()
            }
        }
    )*};
}

plain_items!(u64, f32, bool, String);

impl<T: ListItem> SettingType for Vec<T> {
    const EXPECTED: &'static str = "a list of the usual kind";

    fn from_value(value: &Value) -> Option<Vec<T>> {
        value.as_array()?.iter().map(|item| T::from_value(&item)).collect()
    }

    fn to_value(&self) -> Value {
        T::to_array(self)
    }
}

/// A JSON scalar, or a list of scalars of one kind.
pub fn value_of(json: &Json) -> Option<Value> {
    fn list<T>(items: &[Json], read: impl Fn(&Json) -> Option<T>) -> Option<Value>
    where
        Value: From<Vec<T>>,
    {
        items.iter().map(read).collect::<Option<Vec<T>>>().map(Value::from)
    }
    match json {
        Json::Bool(flag) => Some((*flag).into()),
        Json::String(text) => Some(text.as_str().into()),
        Json::Number(number) => number.as_f64().map(Value::from),
        Json::Array(items) => list(items, Json::as_f64)
            .or_else(|| list(items, Json::as_bool))
            .or_else(|| list(items, |item| item.as_str().map(str::to_owned))),
        Json::Null | Json::Object(_) => None,
    }
}
