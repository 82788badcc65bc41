//! Operators that fail on an argument of the wrong type, where CEL's own would just say no.
//!
//! Backends convert: the Python SDK takes `"5"` for 5, `"true"` for true, and a string of JSON for
//! what it holds. To plain CEL, `"true" == true` is false, so a deny rule would let that call
//! through.

use cel::common::ast::operators::{EQUALS, IN, INDEX, NOT_EQUALS, OPT_INDEX, OPT_SELECT};
use cel::common::ast::{CallExpr, Expr};
use cel::common::types::{CelBool, CelList, CelMap, CelOptional, CelString, DYN_TYPE, Kind};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError, IdedExpr};

use super::paths;

/// This and the next three name the strict operators. CEL source cannot contain `@`, so they clash
/// with nothing.
const SAME: &str = "@same";
const DIFFERENT: &str = "@different";
const AMONG: &str = "@among";
const COLLECTION: &str = "@collection";

pub(super) type Answer<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

/// Adds the strict operators to `env`, under the names that [`substitute`] writes.
pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload(SAME, SAME, vec![DYN_TYPE, DYN_TYPE], |pair| {
        binary(&pair, equals)
    })?;
    env.add_overload(DIFFERENT, DIFFERENT, vec![DYN_TYPE, DYN_TYPE], |pair| {
        binary(&pair, |one, other| equals(one, other).map(|same| !same))
    })?;
    env.add_overload(AMONG, AMONG, vec![DYN_TYPE, DYN_TYPE], |pair| {
        binary(&pair, is_in)
    })?;
    env.add_overload(COLLECTION, COLLECTION, vec![DYN_TYPE], collection)
}

/// Replaces `call` with its strict version, if it has one.
pub(super) fn substitute(call: &mut CallExpr) {
    if let Some((_, strict)) = paths::STRICT
        .iter()
        .find(|(name, _)| *name == call.func_name)
    {
        call.args.splice(..0, call.target.take().map(|text| *text));
        call.func_name = (*strict).to_owned();
    }
    match (call.func_name.as_str(), call.args.first_mut()) {
        (EQUALS, _) => call.func_name = SAME.to_owned(),
        (NOT_EQUALS, _) => call.func_name = DIFFERENT.to_owned(),
        (IN, _) => call.func_name = AMONG.to_owned(),
        (INDEX | OPT_INDEX | OPT_SELECT, Some(object)) => {
            let id = object.id;
            let args = vec![std::mem::take(object)];
            let check = CallExpr {
                func_name: COLLECTION.to_owned(),
                target: None,
                args,
            };
            *object = IdedExpr {
                id,
                expr: Expr::Call(check),
            };
        }
        _ => {}
    }
}

/// Returns whether `value` equals one of `items`. If none does and a comparison failed, it fails
/// too, as CEL's `||` would.
pub(super) fn any_equals(value: &dyn Val, items: &dyn Val) -> Result<bool, ExecutionError> {
    let mut items = items.as_iterable().ok_or_else(wrong_type)?.iter();
    let mut outcome = Ok(false);
    while let Some(item) = items.next() {
        match equals(value, item) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            failure => outcome = failure,
        }
    }
    outcome
}

/// Returns the error for a value of the wrong type. It needs no details, because only its variant
/// is reported.
pub(super) fn wrong_type() -> ExecutionError {
    ExecutionError::no_such_overload("", Vec::new())
}

fn binary<'b, 'v>(
    pair: &[CowVal<'b, 'v>],
    test: fn(&dyn Val, &dyn Val) -> Result<bool, ExecutionError>,
) -> Answer<'b, 'v> {
    let [one, other] = pair else {
        return Err(wrong_type());
    };
    test(one.as_ref(), other.as_ref()).map(|holds| CowVal::owned(CelBool::from(holds)))
}

/// Implements a strict `==`. It fails for unequal values that a backend could convert or resolve to
/// the same one.
fn equals(one: &dyn Val, other: &dyn Val) -> Result<bool, ExecutionError> {
    if one.equals(other) {
        Ok(true)
    } else if let Some((one, other)) = paths::text(one).zip(paths::text(other)) {
        paths::check_distinct(one, other).map(|()| false)
    } else if are_comparable(one, other) {
        Ok(false)
    } else {
        Err(wrong_type())
    }
}

/// Implements a strict `in`, which fails where a strict `==` with an item would.
fn is_in(value: &dyn Val, container: &dyn Val) -> Result<bool, ExecutionError> {
    let found = container
        .as_container()
        .ok_or_else(wrong_type)?
        .contains(value)?;
    match container.get_type().kind() {
        Kind::List if !found => any_equals(value, container),
        // The keys of an argument are all strings, so the first speaks for the others.
        Kind::Map if !found => {
            let key = container.as_iterable().and_then(|keys| keys.iter().next());
            match key {
                Some(key) => equals(value, key),
                None => Ok(false),
            }
        }
        _ => Ok(found),
    }
}

/// Passes its one argument through, and fails unless that is a list, a map or null. In plain CEL,
/// `text.?key` is empty, though a backend may parse the text as JSON and find the key.
fn collection<'b, 'v>(mut only: Vec<CowVal<'b, 'v>>) -> Answer<'b, 'v> {
    let can_be_asked =
        |value: &dyn Val| matches!(kind(value), Kind::List | Kind::Map | Kind::NullType);
    only.pop()
        .filter(|value| present(value.as_ref()).is_none_or(can_be_asked))
        .ok_or_else(wrong_type)
}

/// Whether two values that differ would still differ after a backend had converted one.
fn are_comparable(one: &dyn Val, other: &dyn Val) -> bool {
    let (Some(one), Some(other)) = (present(one), present(other)) else {
        return true;
    };
    if let (Some(one), Some(other)) = (
        one.downcast_ref::<CelList>(),
        other.downcast_ref::<CelList>(),
    ) {
        return one
            .inner()
            .iter()
            .zip(other.inner())
            .all(|(one, other)| are_comparable(&**one, &**other));
    }
    if let (Some(one), Some(other)) = (one.downcast_ref::<CelMap>(), other.downcast_ref::<CelMap>())
    {
        let mut pairs = one
            .inner()
            .iter()
            .filter_map(|(key, one)| Some((one, other.inner().get(key)?)));
        return pairs.all(|(one, other)| are_comparable(&**one, &**other));
    }
    let spells_null = |value: &dyn Val| {
        value
            .downcast_ref::<CelString>()
            .is_some_and(|text| text.inner().trim() == "null")
    };
    match (kind(one), kind(other)) {
        (Kind::NullType, _) | (_, Kind::NullType) => !spells_null(one) && !spells_null(other),
        (one, other) => one == other,
    }
}

/// Unwraps a CEL optional. Any other value is returned as it is.
fn present<'b, 'v>(value: &'b (dyn Val + 'v)) -> Option<&'b (dyn Val + 'v)> {
    value
        .downcast_ref::<CelOptional>()
        .map_or(Some(value), CelOptional::option)
}

/// Returns the type of `value` for comparing, in which all numbers are one type.
fn kind(value: &dyn Val) -> Kind {
    match value.get_type().kind() {
        Kind::Int | Kind::UInt => Kind::Double,
        // Only a `Comparison`, which the compiler puts in the place of `user` or the like, has this type.
        Kind::Dyn => Kind::String,
        other => other,
    }
}
