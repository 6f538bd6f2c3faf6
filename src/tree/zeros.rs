//! A marker for subtrees that always grow with zeros.

use super::visit::{Tree, Visitor, VisitorMut};
use crate::error::Result;

/// A subtree whose new entries are zero whatever the fill, such as an optimizer's moments. Noise in a second moment
/// could be negative, and its square root would then be NaN.
#[derive(Clone)]
pub(crate) struct GrowsWithZeros(pub Box<dyn Tree>);

#[diagnostic::do_not_recommend]
impl Tree for GrowsWithZeros {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.inner(&*self.0)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.inner(&mut *self.0)
    }
}
