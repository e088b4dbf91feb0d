# The settings of otelproc-mail, Slurm's MailProg. Install this file as /etc/otelproc/mail.yaml on each
# controller, readable by SlurmUser. Without the file, mail goes through /usr/sbin/sendmail.
report_timeout: 45s
mail:
  sender: slurm@example.org
  default_domain: example.org
  # To send through an SMTP server instead of sendmail:
  # smtp:
  #   host: smtp.example.org
  #   port: 587
  #   starttls: true
  #   username: slurm
  #   password_file: /etc/otelproc/smtp-password
