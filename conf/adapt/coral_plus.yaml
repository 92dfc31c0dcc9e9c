center: true
coral_plus: true
