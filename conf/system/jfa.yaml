kind: jfa
