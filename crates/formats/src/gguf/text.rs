//! Metadata values as a person types them.

use serde::de::DeserializeOwned;

use super::Value;

/// The types that an untyped value is tried as, in order.
const GUESSES: [&str; 7] = ["bool", "u32", "i32", "u64", "i64", "f32", "string"];

fn one<T: std::str::FromStr + Into<Value>>(text: &str) -> Option<Value> {
    text.trim().to_ascii_lowercase().parse::<T>().ok().map(Into::into)
}

fn many<T: DeserializeOwned>(text: &str) -> Option<Value>
where
    Vec<T>: Into<Value>,
{
    serde_json::from_str::<Vec<T>>(text).ok().map(Into::into)
}

impl Value {
    /// The names that [`Value::parse`] takes. Each can also stand in brackets, for an array.
    pub const TYPE_NAMES: [&str; 12] =
        ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32", "f64", "bool", "string"];

    /// Reads `text` as the named type. A string is taken as it is, and an array is JSON.
    pub fn parse(type_name: &str, text: &str) -> Option<Value> {
        macro_rules! read {
            ($($ty:ty),*) => {
                match type_name.to_ascii_lowercase().as_str() {
                    "string" => Some(text.into()),
                    "[string]" => many::<String>(text),
                    $(stringify!($ty) => one::<$ty>(text),
                    concat!("[", stringify!($ty), "]") => many::<$ty>(text),)*
                    _ => None,
                }
            };
        }
        let value: Value = read!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64, bool)?;
        let is_finite = |item: &Value| item.as_f64().is_none_or(f64::is_finite);
        let items_are_finite = value.as_array().is_none_or(|array| array.iter().all(|item| is_finite(&item)));
        (is_finite(&value) && items_are_finite).then_some(value)
    }

    /// Reads `text` as the first usual type that holds it.
    pub fn guess(text: &str) -> Value {
        let arrays = GUESSES.iter().find_map(|name| Value::parse(&format!("[{name}]"), text));
        arrays
            .or_else(|| GUESSES.iter().find_map(|name| Value::parse(name, text)))
            .unwrap_or_else(|| text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_their_type_or_refused() {
        assert_eq!(Value::parse("U16", " 7"), Some(Value::U16(7)));
        assert_eq!(Value::parse("bool", "True"), Some(Value::Bool(true)));
        assert_eq!(Value::parse("String", " A=b "), Some(" A=b ".into()));
        assert_eq!(Value::parse("[f32]", "[1, 0.5]"), Some(vec![1.0_f32, 0.5].into()));
        for (name, text) in
            [("u8", "256"), ("u32", "-1"), ("i32", "1.5"), ("f32", "1e99"), ("[u8]", "1"), ("u7", "1")]
        {
            assert_eq!(Value::parse(name, text), None, "{name} {text}");
        }
        let guessed = ["false", "8", "-8", "5000000000", "1e-5", "nan", "", r#"["a"]"#, "[1, -1]", "[x"];
        let names = ["bool", "u32", "i32", "u64", "f32", "String", "String", "[String]", "[i32]", "String"];
        assert_eq!(guessed.map(|text| Value::guess(text).type_name()), names);
    }
}
