//! `{field}` placeholders in job options: substitution in `key`, and rejection everywhere else.

use std::ops::Range;

use super::Invalid;

/// Yields the byte range of each `{field}` in `text`, braces included, with the field's name.
/// Braces around anything else, such as `{}` or a JSON object, are literal text.
fn find_placeholders(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    text.match_indices('{').filter_map(|(start, _)| {
        let content = &text[start + 1..];
        let length = content.find(|c: char| !c.is_alphanumeric() && !"_-. ".contains(c))?;
        let field = content[..length].trim();
        (content[length..].starts_with('}') && !field.is_empty())
            .then_some((start..start + length + 2, field))
    })
}

/// Fails if `value`, the text of `option`, contains a placeholder whose name satisfies `is_field`.
pub(super) fn reject_placeholder(
    option: &str,
    value: &str,
    is_field: impl Fn(&str) -> bool,
) -> Result<(), Invalid> {
    match find_placeholders(value).find(|(_, field)| is_field(field)) {
        None => Ok(()),
        Some((range, _)) => Err(Invalid(format!(
            "`{option}` contains the placeholder {}, which is not substituted there; write a literal \
             value. Placeholders apply only to a handler's `command` and to the `key` of a \
             `for_each` step",
            &value[range]
        ))),
    }
}

/// Replaces each `{field}` in `template` with `get_field(field)`, and `{{field}}` with `{field}`.
#[cfg(feature = "store")]
pub(crate) fn substitute_placeholders(
    template: &str,
    get_field: impl Fn(&str) -> Result<String, Invalid>,
) -> Result<String, Invalid> {
    let (mut text, mut offset) = (String::new(), 0);
    for (range, field) in find_placeholders(template) {
        let prefix = &template[offset..range.start];
        offset = range.end;
        match prefix.strip_suffix('{') {
            Some(prefix) if template[offset..].starts_with('}') => {
                text.extend([prefix, &template[range]]);
                offset += 1;
            }
            _ => text.extend([prefix, &get_field(field)?]),
        }
    }
    Ok(text + &template[offset..])
}
