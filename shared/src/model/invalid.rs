//! The validation error of the model.

/// A value that violates a rule of the model. The message names the value and the rule.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Parses the name of an enum variant. `expected` describes the enum in the error message.
pub(crate) fn parse_variant<T>(text: &str, expected: &str) -> Result<T, Invalid>
where
    T: strum::VariantArray + Copy + Into<&'static str>,
{
    T::VARIANTS.iter().copied().find(|&variant| variant.into() == text).ok_or_else(|| {
        let names: Vec<&str> = T::VARIANTS.iter().map(|&variant| variant.into()).collect();
        Invalid(format!("{text:?} is not {expected}; choose from {}", names.join(", ")))
    })
}

/// Implements `as_str`, `Display` and `FromStr` for an enum, with its variants' `strum` names.
macro_rules! impl_variant_text {
    ($type:ty, $expected:literal) => {
        impl $type {
            pub fn as_str(self) -> &'static str {
                self.into()
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::model::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::model::parse_variant(text, $expected)
            }
        }
    };
}
pub(crate) use impl_variant_text;
