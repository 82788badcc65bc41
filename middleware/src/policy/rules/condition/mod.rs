//! Evaluates a rule's `when`, which is a CEL expression over `args`, `caller` and `tool`.

mod arguments;
mod compile;
mod paths;
mod spelling;
mod strict;
mod variables;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use cel::common::types::{CelBool, CelString};
use cel::{Context, Env, ExecutionError, IdedExpr, Value};

pub(super) use self::arguments::Arguments;
use self::arguments::Wanted;
use self::spelling::{CallerAlias, Literals};
use self::variables::{Pattern, Variables};
use crate::identity::Identity;
use crate::identity::unknown::ClaimKind;
use crate::mcp::refusal::Refusal;

/// The CEL functions and macros. They are declared once, because that takes far longer than
/// evaluating a condition.
static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    // These fail only on a name that is declared already, and the standard library has none of
    // these.
    let _ = env.add_extension(cel::extensions::strings);
    let _ = strict::declare(&mut env);
    let _ = paths::declare(&mut env);
    Arc::new(env)
});

/// A compiled condition.
#[derive(Debug)]
pub(super) struct Condition {
    source: String,
    expression: IdedExpr,
    /// The argument keys that the condition reads, or `None` if it does not read `args`.
    wanted: Option<Wanted>,
    patterns: Vec<Pattern>,
    /// The condition's string literals, if it reads the caller's names or groups as plain text.
    literals: Option<Literals>,
    /// The facts about the caller that the condition reads, and that could be unknown.
    pub facts: Vec<ClaimKind>,
}

/// Why a condition is neither true nor false.
pub(super) enum Failure {
    /// It cannot be evaluated for this call. The cause never quotes an argument.
    Failed(&'static str),
    /// A backend could read the arguments differently, so the whole message is refused.
    Ambiguous(Refusal),
}

impl Condition {
    pub fn reads_arguments(&self) -> bool {
        self.wanted.is_some()
    }

    /// Returns whether the condition may read `name`, which is `args`, `args.<key>` or
    /// `caller.<field>`.
    pub fn may_read(&self, name: &str) -> bool {
        match (name.split_once('.'), &self.wanted) {
            (Some(("caller", field)), _) => self.source.contains(field),
            (Some(("args", key)), Some(wanted)) => {
                wanted.whole || wanted.top.iter().any(|own| unicase::eq(&**own, key))
            }
            (_, wanted) => name == "args" && wanted.is_some(),
        }
    }

    /// Returns the top-level keys of `args` that the condition reads.
    pub fn mentions(&self) -> impl Iterator<Item = &String> {
        self.wanted.iter().flat_map(|wanted| &wanted.top)
    }

    pub fn holds(
        &self,
        caller: &Identity,
        tool: &str,
        arguments: &Arguments<'_>,
    ) -> Result<bool, Failure> {
        self.evaluate(caller, None, tool, arguments)
    }

    /// Returns whether the condition holds under any name that the caller has had, in any case.
    /// That is enough for a denial.
    pub fn may_hold(
        &self,
        caller: &Identity,
        tool: &str,
        arguments: &Arguments<'_>,
    ) -> Result<bool, Failure> {
        if self.holds(caller, tool, arguments)? {
            return Ok(true);
        }
        let Some(literals) = &self.literals else {
            return Ok(false);
        };
        for spelling in literals.spellings(caller) {
            if self.evaluate(caller, Some(&spelling), tool, arguments)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs the interpreter. `spelling` replaces the caller's own names.
    fn evaluate(
        &self,
        caller: &Identity,
        spelling: Option<&CallerAlias>,
        tool: &str,
        arguments: &Arguments<'_>,
    ) -> Result<bool, Failure> {
        let args = self
            .wanted
            .as_ref()
            .map(|wanted| wanted.read(arguments))
            .transpose()?;
        let variables = Variables {
            caller,
            spelling,
            tool: CelString::from(tool),
            args,
            patterns: &self.patterns,
            facts: &self.facts,
        };
        let evaluate = || {
            let mut context = Context::with_env(Arc::clone(&ENV));
            context.set_variable_resolver(&variables);
            let value =
                Value::resolve_val(&self.expression, &context).map_err(|error| cause(&error))?;
            value
                .downcast_ref::<CelBool>()
                .map(|holds| *holds.inner())
                .ok_or("its value is not true or false")
        };
        // The interpreter works on a caller's values, and a panic in it must deny like any other
        // failure.
        catch_unwind(AssertUnwindSafe(evaluate))
            .unwrap_or(Err("it cannot be evaluated"))
            .map_err(Failure::Failed)
    }
}

/// Describes an evaluation error in fixed words. The interpreter's own messages quote the caller's
/// values, which must stay out of logs.
fn cause(error: &ExecutionError) -> &'static str {
    match error {
        ExecutionError::NoSuchKey(_) => {
            "it reads a key that is absent, so test for that with has() first"
        }
        ExecutionError::FunctionError { function, .. } if function == paths::FUNCTION => {
            "a path is not absolute, or not in its shortest form"
        }
        // Compiling found every name, so this is one whose value is withheld.
        ExecutionError::UndeclaredReference(_) => {
            "it asks what is not known of the caller, or about a name that differs from theirs only in spelling"
        }
        ExecutionError::NoSuchOverload(_)
        | ExecutionError::UnexpectedType { .. }
        | ExecutionError::UnsupportedBinaryOperator(..)
        | ExecutionError::ValuesNotComparable(..) => "a value has the wrong type",
        _ => "an operation is not defined for the values it got",
    }
}
