//! Compiles a condition. It reports mistakes before any call runs, notes what the condition reads,
//! and rewrites comparisons that plain CEL would get wrong.

use std::fmt::Display;
use std::sync::Arc;

use cel::common::ast::operators::{
    EQUALS, IN, INDEX, LOGICAL_NOT, NOT_EQUALS, OPT_INDEX, OPT_SELECT,
};
use cel::common::ast::{CallExpr, EntryExpr, Expr, ListExpr, LiteralValue, SelectExpr, SourceInfo};
use cel::{Context, ExecutionError, IdedExpr};
use regex::Regex;

use super::arguments::Wanted;
use super::spelling::Literals;
use super::variables::{CALLER_FIELDS, GROUPS, ID, Pattern, SCOPES, USER, fact_of};
use super::{Condition, ENV, strict};
use crate::identity::unknown::ClaimKind;

const LONGEST: usize = 4096;
const VARIABLES: [&str; 3] = ["args", "caller", "tool"];

impl Condition {
    /// Compiles `source`. The error gives the line and column of the mistake.
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.trim().is_empty() || source.len() > LONGEST {
            return Err(format!(
                "a condition has 1 to {LONGEST} bytes: write one, or split it among rules"
            ));
        }
        let program = ENV
            .compile(source)
            .map_err(|errors| match errors.errors.first() {
                Some(error) => mistake(error.pos.0, error.pos.1, &error.msg),
                None => mistake(1, 1, "it is not CEL"),
            })?;
        let mut expression = program.expression().clone();
        let mut compiler = Compiler {
            source,
            places: program.source_info(),
            locals: Vec::new(),
            loops: false,
            reads_names: false,
            wanted: Wanted::default(),
            strings: Vec::new(),
            patterns: Vec::new(),
            facts: Vec::new(),
        };
        if is_never_boolean(&expression) {
            return Err(compiler.mistake(
                expression.id,
                "it must be true or false, so compare it with something",
            ));
        }
        compiler.visit(&mut expression)?;

        let Compiler {
            mut wanted,
            strings,
            patterns,
            loops,
            reads_names,
            facts,
            ..
        } = compiler;
        let literals = if reads_names {
            Some(Literals::new(&strings))
        } else {
            None
        };
        // A loop over an object's keys can compare them with any string that the condition holds.
        if loops {
            wanted.inner.extend(strings);
        }
        if wanted.whole {
            wanted.top.extend(wanted.inner.iter().cloned());
        }
        let wanted = if wanted.is_empty() {
            None
        } else {
            Some(wanted)
        };
        Ok(Self {
            source: source.to_owned(),
            expression,
            wanted,
            patterns,
            literals,
            facts,
        })
    }
}

/// Walks a parsed condition, and collects what it reads.
struct Compiler<'a> {
    source: &'a str,
    places: &'a SourceInfo,
    /// The variables of the macros around the current node.
    locals: Vec<String>,
    /// Whether the condition has a macro that loops, such as `exists`.
    loops: bool,
    /// Whether the condition reads the caller's names or groups as plain text.
    reads_names: bool,
    wanted: Wanted,
    strings: Vec<String>,
    patterns: Vec<Pattern>,
    facts: Vec<ClaimKind>,
}

impl Compiler<'_> {
    /// Checks `node` and everything below it, and rewrites it where needed.
    fn visit(&mut self, node: &mut IdedExpr) -> Result<(), String> {
        let id = node.id;
        spell_as_field(node);
        match &mut node.expr {
            Expr::Literal(LiteralValue::String(text)) => self.strings.push(text.inner().to_owned()),
            Expr::Literal(_) => {}
            Expr::Ident(name) if name == "args" => self.wanted.whole = true,
            Expr::Ident(name) if name == "caller" => {
                self.reads_names = true;
                self.facts
                    .extend(CALLER_FIELDS.into_iter().filter_map(fact_of));
            }
            Expr::Ident(name) if self.is_declared(name) => {}
            Expr::Ident(name) => {
                return Err(self.mistake(
                    id,
                    format!("`{name}` is unknown: use args, caller or tool, or quote it"),
                ));
            }
            Expr::Select(select) => self.visit_member(id, &mut select.operand, &select.field)?,
            Expr::Call(call) => {
                self.visit_call(id, call)?;
                // No value can come from the caller before `args` has been read.
                if !self.wanted.is_empty() {
                    strict::substitute(call);
                }
            }
            Expr::List(list) => {
                for item in &mut list.elements {
                    self.visit(item)?;
                }
            }
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.visit(&mut entry.key)?;
                        self.visit(&mut entry.value)?;
                    }
                }
            }
            Expr::Comprehension(each) => {
                self.loops = true;
                let outer = self.locals.len();
                self.visit(&mut each.iter_range)?;
                self.locals.extend(
                    [&each.iter_var, &each.accu_var]
                        .into_iter()
                        .chain(&each.iter_var2)
                        .cloned(),
                );
                if let Some(name) = self
                    .locals
                    .iter()
                    .find(|name| VARIABLES.contains(&name.as_str()))
                {
                    return Err(self.mistake(
                        id,
                        format!("`{name}` is taken: give the loop another variable"),
                    ));
                }
                for part in [
                    &mut each.accu_init,
                    &mut each.loop_cond,
                    &mut each.loop_step,
                    &mut each.result,
                ] {
                    self.visit(part)?;
                }
                self.locals.truncate(outer);
            }
            Expr::Struct(_) | Expr::Unspecified => {
                return Err(self.mistake(id, "there are no message types here: write a map"));
            }
        }
        Ok(())
    }

    /// Notes that the condition reads the member `key` of `object`.
    fn visit_member(&mut self, id: u64, object: &mut IdedExpr, key: &str) -> Result<(), String> {
        match name_of(object) {
            Some("args") => {
                self.wanted.top.insert(key.to_owned());
            }
            Some("caller") if CALLER_FIELDS.contains(&key) => {
                self.reads_names |= matches!(key, "user" | "id" | "groups");
                self.facts.extend(fact_of(key));
            }
            Some("caller") => {
                let fields = CALLER_FIELDS.join(", ");
                return Err(
                    self.mistake(id, format!("caller has no `{key}`: choose among {fields}"))
                );
            }
            Some("tool") => {
                return Err(self.mistake(id, "`tool` is the tool's name, and has no fields"));
            }
            _ => {
                self.wanted.inner.insert(key.to_owned());
                self.visit(object)?;
            }
        }
        Ok(())
    }

    /// Checks a call of a function or operator. Comparisons with the caller's names, groups or
    /// scopes, and matches against a literal pattern, are rewritten to an `in` on a special
    /// variable.
    fn visit_call(&mut self, id: u64, call: &mut CallExpr) -> Result<(), String> {
        for argument in &mut call.args {
            spell_as_field(argument);
        }
        self.facts
            .extend(call.args.iter().filter_map(field_of).filter_map(fact_of));
        let test = |name: &str| IdedExpr {
            id,
            expr: Expr::Ident(name.to_owned()),
        };
        match (
            call.func_name.as_str(),
            call.target.as_deref_mut(),
            call.args.as_mut_slice(),
        ) {
            // `caller.user == x` becomes `[x] in @user`, because `in` can fail and `==` cannot.
            (operator @ (EQUALS | NOT_EQUALS), None, [user, other] | [other, user])
                if name_test(user).is_some() =>
            {
                self.visit(other)?;
                let names = IdedExpr {
                    id,
                    expr: Expr::List(ListExpr::new(vec![std::mem::take(other)])),
                };
                let args = vec![names, test(name_test(user).unwrap_or(USER))];
                let among = CallExpr {
                    func_name: IN.to_owned(),
                    target: None,
                    args,
                };
                *call = if operator == EQUALS {
                    among
                } else {
                    let args = vec![IdedExpr {
                        id,
                        expr: Expr::Call(among),
                    }];
                    CallExpr {
                        func_name: LOGICAL_NOT.to_owned(),
                        target: None,
                        args,
                    }
                };
            }
            (IN, None, [user, names]) if name_test(user).is_some() => {
                self.visit(names)?;
                call.args = vec![std::mem::take(names), test(name_test(user).unwrap_or(USER))];
            }
            (IN, None, [item, list]) if matches!(field_of(list), Some("groups" | "scopes")) => {
                self.visit(item)?;
                *list = test(if field_of(list) == Some("groups") {
                    GROUPS
                } else {
                    SCOPES
                });
            }
            (IN, None, [key, object]) | (INDEX | OPT_INDEX | OPT_SELECT, None, [object, key])
                if string_of(key).is_some() =>
            {
                self.visit_member(id, object, string_of(key).unwrap_or_default())?;
            }
            ("matches", Some(text), [regex]) | ("matches", None, [text, regex])
                if string_of(regex).is_some() =>
            {
                self.visit(text)?;
                let compiled =
                    Regex::new(string_of(regex).unwrap_or_default()).map_err(|error| {
                        let error = error.to_string();
                        self.mistake(
                            regex.id,
                            format!(
                                "bad regular expression, {}",
                                error.lines().last().unwrap_or("")
                            ),
                        )
                    })?;
                let name = format!("@pattern{}", self.patterns.len());
                let args = vec![std::mem::take(text), test(&name)];
                self.patterns.push(Pattern(name, compiled));
                *call = CallExpr {
                    func_name: IN.to_owned(),
                    target: None,
                    args,
                };
            }
            (function, target, args) => {
                // Such as `optional` in `optional.of(x)`.
                let namespace = target
                    .as_deref()
                    .and_then(name_of)
                    .filter(|name| !self.is_declared(name));
                let is_qualified =
                    namespace.is_some_and(|space| exists(&format!("{space}.{function}"), false));
                let is_operator = !function.starts_with(|first: char| first.is_ascii_alphabetic());
                if !is_qualified && !is_operator && !exists(function, target.is_some()) {
                    return Err(self.mistake(
                        id,
                        format!("there is no function `{function}` to call like this"),
                    ));
                }
                if !is_qualified && let Some(target) = target {
                    self.visit(target)?;
                }
                for argument in args {
                    self.visit(argument)?;
                }
            }
        }
        Ok(())
    }

    /// Returns whether `name` is a variable, a loop variable or a type.
    fn is_declared(&self, name: &str) -> bool {
        VARIABLES.contains(&name)
            || self.locals.iter().any(|local| local == name)
            || ENV.types().find_type(name).is_some()
    }

    /// Formats an error at the position of the node `id`.
    fn mistake(&self, id: u64, cause: impl Display) -> String {
        let start = self
            .places
            .offset_for(id)
            .map_or(0, |(start, _)| start as usize);
        let before = &self.source[..self.source.floor_char_boundary(start)];
        let column = before
            .rsplit('\n')
            .next()
            .unwrap_or_default()
            .chars()
            .count()
            + 1;
        mistake(before.matches('\n').count() + 1, column, cause)
    }
}

fn mistake(line: impl Display, column: impl Display, cause: impl Display) -> String {
    format!("the condition has a mistake at its line {line}, column {column}: {cause}")
}

/// Returns whether the interpreter has `function`. It offers no list, so this calls the function
/// without arguments and looks at the kind of error.
fn exists(function: &str, is_method: bool) -> bool {
    let mut target = None;
    if is_method {
        target = Some(Box::new(IdedExpr {
            id: 0,
            expr: Expr::Literal(LiteralValue::Null),
        }));
    }
    let call = Expr::Call(CallExpr {
        func_name: function.to_owned(),
        target,
        args: Vec::new(),
    });
    let outcome = Context::with_env(Arc::clone(&ENV)).resolve(&IdedExpr { id: 0, expr: call });
    !matches!(outcome, Err(ExecutionError::UndeclaredReference(_)))
}

/// Turns `caller["user"]` into `caller.user`, so that both compare alike.
fn spell_as_field(node: &mut IdedExpr) {
    if let Expr::Call(call) = &mut node.expr
        && let (INDEX, [object, key]) = (call.func_name.as_str(), call.args.as_mut_slice())
        && let (Some("caller"), Some(field)) = (name_of(object), string_of(key))
    {
        let field = field.to_owned();
        let operand = Box::new(std::mem::take(object));
        node.expr = Expr::Select(SelectExpr {
            operand,
            field,
            test: false,
        });
    }
}

fn is_never_boolean(node: &IdedExpr) -> bool {
    match &node.expr {
        Expr::Literal(literal) => !matches!(literal, LiteralValue::Boolean(_)),
        Expr::Ident(name) => VARIABLES.contains(&name.as_str()),
        Expr::List(_) | Expr::Map(_) => true,
        _ => field_of(node).is_some_and(|field| CALLER_FIELDS.contains(&field)),
    }
}

fn name_of(node: &IdedExpr) -> Option<&str> {
    if let Expr::Ident(name) = &node.expr {
        Some(name)
    } else {
        None
    }
}

fn string_of(node: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr {
        Some(text.inner())
    } else {
        None
    }
}

/// Returns the special variable that replaces `node`, if that is `caller.user` or `caller.id`.
fn name_test(node: &IdedExpr) -> Option<&'static str> {
    match field_of(node)? {
        "user" => Some(USER),
        "id" => Some(ID),
        _ => None,
    }
}

/// The field of `caller` that `node` reads.
fn field_of(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Select(select) if !select.test && name_of(&select.operand) == Some("caller") => {
            Some(&select.field)
        }
        _ => None,
    }
}
